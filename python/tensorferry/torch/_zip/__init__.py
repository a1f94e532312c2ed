"""torch.save and torch.load, at the device's speed."""

from __future__ import annotations

import errno
import os
import pickle
import stat
from collections.abc import Callable
from typing import IO, Any, TypeAlias

import torch

from ..._compat.serialization import is_skipping_data, maps_by_default
from ..._io.progress import expect, reporting
from ..._io.writer import Writer
from ..._native import File, open_replacement
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .loading import load_archive, open_archive, use_weights_only
from .saving import pickle_apart, write_checkpoint

MapLocation: TypeAlias = Callable[..., Any] | torch.device | str | dict[str, str] | None


class _FollowingWriter(Writer):
    _follows_links = True


def save(
    obj: object,
    f: AnyPath | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    durable: bool = True,
    atomic: bool | None = None,
    progress: Progress = None,
) -> None:
    """As torch.save. A path is replaced atomically, and `durable=False` skips only the fsyncs.

    Where it has to be written in place, this warns once; `atomic=True` refuses instead, and
    `atomic=False` always writes in place. A device or a pipe is streamed to.
    The tensors must not change until it returns. `async_save` lets them change sooner.
    """
    options = (
        pickle_module,
        pickle_protocol,
        _use_new_zipfile_serialization,
        _disable_byteorder_record,
    )
    with reporting(progress):
        if not isinstance(f, str | bytes | os.PathLike):
            if atomic:
                raise ValueError("a file object can't be replaced atomically: pass its path")
            torch.save(obj, f, *options)
            return

        wait_for(f)
        if _is_stream(f):
            if atomic:
                reason = "a device or a pipe cannot be replaced atomically; leave atomic=True out"
                raise OSError(errno.EINVAL, reason, os.fspath(f))
            _stream(obj, f, options)
        elif not _use_new_zipfile_serialization:
            with _FollowingWriter(f, durable=durable, atomic=atomic) as out:
                torch.save(obj, out, *options)  # type: ignore[arg-type]
        elif is_skipping_data():
            if atomic:
                raise ValueError(f"{f!r}: under skip_data torch saves in place, so not atomically")
            torch.save(obj, os.fsdecode(f), *options)
        else:
            # First, so that what can't be pickled costs no file that is written in place.
            pickled, storages = pickle_apart(obj, pickle_module, pickle_protocol)
            with open_replacement(f, durable=durable, atomic=atomic, follow=True) as file:
                write_checkpoint(file, pickled, storages, not _disable_byteorder_record)


def _stream(obj: object, path: AnyPath, options: tuple[Any, ...]) -> None:
    try:
        with open(path, "wb") as stream:
            torch.save(obj, stream, *options)
    except (OSError, RuntimeError) as error:
        # torch fails again as it ends the archive, and then gives no cause.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.filename or not cause.errno:
            raise
        raise OSError(cause.errno, cause.strerror, os.fspath(path)) from error


def _is_stream(path: AnyPath) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False  # Saving reports what is wrong, if anything is.
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def load(
    f: AnyPath | IO[bytes],
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    progress: Progress = None,
    **pickle_load_args: Any,
) -> Any:
    """As torch.load. Raises FormatError for a damaged file, and ChecksumError for changed bytes."""
    with reporting(progress):
        if isinstance(f, str | bytes | os.PathLike):
            f = os.fsdecode(f)
            wait_for(f)
            with File(f) as file:
                expect(lambda: file.size)
                archive = open_archive(file, f)
                if archive and _wants_owned_data(map_location, mmap):
                    safe = use_weights_only(weights_only, pickle_module)
                    module = None if safe else pickle_module or pickle
                    return load_archive(archive, map_location, module, pickle_load_args)
        return torch.load(
            f, map_location, pickle_module, weights_only=weights_only, mmap=mmap, **pickle_load_args
        )


def _wants_owned_data(map_location: MapLocation, mmap: bool | None) -> bool:
    return not (
        (maps_by_default() if mmap is None else mmap)
        or str(map_location).partition(":")[0] == "meta"
        or type(torch.empty(0, device="cpu")) is not torch.Tensor  # Under FakeTensorMode.
        or is_skipping_data()
    )
