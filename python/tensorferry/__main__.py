"""The commands that need Python. The tensorferry program hands over to this."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ._errors import FormatError
from ._formats.report import Report
from ._verify import verify

_SOUND, _DAMAGED, _USAGE = 0, 1, 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message}; see '{self.prog} --help'")
        sys.exit(_USAGE)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tensorferry")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "verify",
        help="check checkpoints",
        description="Check the structure and the checksums of checkpoints, without loading them.",
        epilog="Exit status: 0 if all are sound, 1 if any is damaged or unreadable, 2 for misuse.",
    )
    command.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a safetensors file, a file from torch.save, a shard index, or a folder",
    )
    return max(_verify_and_tell(path) for path in parser.parse_args(arguments).paths)


def _verify_and_tell(path: str) -> int:
    try:
        report = verify(path)
    except FormatError as error:
        _complain(str(error))
    except OSError as error:
        _complain(f"{os.fsdecode(error.filename or path)}: {error.strerror or error}")
    except (EOFError, ValueError, ImportError) as error:
        _complain(f"{path}: {error}")
    else:
        print(_one_line(f"{path}: {_describe(report)}"))
        for skipped in report.skipped:
            print(_one_line(f"{skipped}: skipped: its format can't be checked"))
        sys.stdout.flush()
        return _SOUND
    return _DAMAGED


def _describe(report: Report) -> str:
    if not report.checksummed:
        checksums = "no checksums, so only the structure was checked"
    elif report.checksummed == report.items:
        checksums = "all checksums match"
    else:
        checksums = f"{report.checksummed:,} checksums match, and the other items have none"
    counts = {"file": report.files, "item": report.items, "byte": report.nbytes}
    contents = ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items())
    return f"OK: {checksums} ({report.format}: {contents})"


def _complain(message: str) -> None:
    print(_one_line(f"tensorferry: {message}"), file=sys.stderr)


def _one_line(text: str) -> str:
    """Names come from files, and may hold anything."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding
    return shown.encode(encoding, "backslashreplace").decode(encoding)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing needs cleaning up.
    try:
        sys.exit(main())
    except OSError as failure:
        _complain(f"cannot write to standard output: {failure.strerror}")
        os._exit(_DAMAGED)  # An ordinary exit would try the output again.
