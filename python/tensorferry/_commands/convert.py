"""tensorferry convert."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

from .._convert.convert import convert, keeps_dtype
from .._convert.sources import read_contents
from .._formats.contents import Contents
from .._formats.safetensors.dtypes import NAMES
from .output import FAILED, FAILURES, OK, complain, complain_of, count_of, one_line

DTYPES = {NAMES[code]: code for code in ("BF16", "F16", "F32", "F64")}

_BAR_WIDTH = 24


def run(
    source: str,
    destination: str,
    dtype: str | None,
    max_shard_size: str | None,
    skip_unsupported: bool,
) -> int:
    code = DTYPES[dtype] if dtype else None
    subject = source
    try:
        with _cleaning_up_on_signals(), ExitStack() as files:
            contents = read_contents(source, files)
            if not _tell_of_losses(source, contents, skip_unsupported):
                return FAILED
            subject = ""  # From here on, errors name their own files.
            files.callback(_show, "")
            overflows = convert(
                contents, destination, code, max_shard_size, lambda step: partial(_show_bar, step)
            )
    except FAILURES as error:
        return complain_of(error, subject)

    if contents.format != "safetensors":
        for name in contents.metadata or ():
            complain(f"{name!r} is no tensor, so it is kept as text in the metadata")
    for name, tensor in contents.tensors.items():
        if code and keeps_dtype(tensor.dtype):
            complain(f"tensor {name!r} stays {tensor.dtype}, which can't be cast")
    for name, count in overflows.items():
        complain(f"tensor {name!r}: {count_of(count, 'value')} overflowed {dtype} to infinity")
    print(one_line(f"{destination}: wrote {count_of(len(contents.tensors), 'tensor')}"))
    return OK


def _tell_of_losses(source: str, contents: Contents, skip_unsupported: bool) -> bool:
    """Gives whether to go on."""
    lost = dict(contents.unsupported)
    for name in contents.absent:
        if contents.lacks_bytes:
            lost[name] = "in the index, but in no shard"
        else:
            complain(f"{name!r} is in the index but in no shard, as a tied weight is; left out")
    for name, what in lost.items():
        complain(f"{'left out' if skip_unsupported else 'cannot convert'} {name!r}: it is {what}")
    if lost and not contents.tensors:
        complain(
            f"{source}: nothing was written, as no tensor can be converted. If it holds a whole "
            "module, load it with torch and save its state_dict()"
        )
        return False
    if lost and not skip_unsupported:
        complain(f"{source}: nothing was written; --skip-unsupported converts the rest")
    return skip_unsupported or not lost


def _show_bar(step: str, done: int, total: int) -> None:
    if total:
        _show(
            f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {100 * done // total:3}% {step}"
        )


def _show(line: str) -> None:
    """Blanks instead of an escape sequence work on every kind of terminal."""
    if sys.stderr.isatty():
        width = min(os.get_terminal_size(sys.stderr.fileno()).columns or 80, 2 * _BAR_WIDTH) - 1
        print(f"\r{line[:width]:{width}}\r", end="", file=sys.stderr, flush=True)


class _StoppedError(BaseException):
    pass


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Unfinished shards are removed, and then the signal ends the process as it would have."""

    def stop(number: int, _: object) -> NoReturn:
        raise _StoppedError(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        yield
    except _StoppedError as stopped:
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
        raise
