"""torch.save and torch.load, at the device's speed."""

from __future__ import annotations

import errno
import functools
import os
import pickle
import stat
import warnings
from collections.abc import Callable
from typing import IO, Any, ParamSpec, TypeAlias

import torch

from ..._compat.serialization import is_skipping_data, maps_by_default, stock_load, stock_save
from ..._errors import LoadErrors
from ..._formats.kinds import Kind, identify_file
from ..._formats.safetensors.loading import load_all, refuse_contents
from ..._io.progress import expect, reporting
from ..._io.writer import Writer
from ..._native import open_replacement, open_shared
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .._safetensors.loading import Torch
from .loading import load_archive, open_archive, use_weights_only
from .saving import pickle_apart, write_checkpoint

MapLocation: TypeAlias = Callable[..., Any] | torch.device | str | dict[str, str] | None
_Arguments = ParamSpec("_Arguments")

_SAFETENSORS_SUFFIX = ".safetensors"
_TORCH_KINDS = (Kind.ZIP, Kind.PICKLE, Kind.TAR)
_ERRORS = LoadErrors()


class _FollowingWriter(Writer):
    _follows_links = True


def _needs_a_path(save: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """safetensors has a `save` too, which gives bytes. Python's own message would not say so."""

    @functools.wraps(save)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        target = args[1] if len(args) > 1 else kwargs.get("f")
        if target is None or isinstance(target, dict):  # Its second argument is the metadata.
            raise TypeError(
                "save() needs a path or a file, as torch.save does. For a safetensors file, call "
                "save_file(tensors, path); for its bytes, safetensors.torch.save(tensors)"
            )
        save(*args, **kwargs)

    return checked


@_needs_a_path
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
            stock_save(obj, f, *options)
            return

        if os.fsdecode(f).endswith(_SAFETENSORS_SUFFIX):
            warnings.warn(
                f"{os.fsdecode(f)!r} gets torch.save's format, whatever its name, and safetensors "
                "readers will refuse it. To write safetensors, call save_file",
                stacklevel=3,
            )
        wait_for(f)
        if _is_stream(f):
            if atomic:
                reason = "a device or a pipe cannot be replaced atomically; leave atomic=True out"
                raise OSError(errno.EINVAL, reason, os.fspath(f))
            _stream(obj, f, options)
        elif not _use_new_zipfile_serialization:
            with _FollowingWriter(f, durable=durable, atomic=atomic) as out:
                stock_save(obj, out, *options)
        elif is_skipping_data():
            if atomic:
                raise ValueError(f"{f!r}: under skip_data torch saves in place, so not atomically")
            stock_save(obj, os.fsdecode(f), *options)
        else:
            # First, so that what can't be pickled costs no file that is written in place.
            pickled, storages = pickle_apart(obj, pickle_module, pickle_protocol)
            with open_replacement(f, durable=durable, atomic=atomic, follow=True) as file:
                write_checkpoint(file, pickled, storages, not _disable_byteorder_record)


def _stream(obj: object, path: AnyPath, options: tuple[Any, ...]) -> None:
    try:
        with open(path, "wb") as stream:
            stock_save(obj, stream, *options)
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
    check: bool = True,
    progress: Progress = None,
    **pickle_load_args: Any,
) -> Any:
    """As torch.load, and a safetensors file is told by its contents, whatever its name.

    Raises FormatError for a damaged file and, unless `check` is off, ChecksumError for changed
    bytes.
    """
    refuse_contents(f)
    options = {"weights_only": weights_only, "mmap": mmap, **pickle_load_args}
    with reporting(progress):
        if not isinstance(f, str | bytes | os.PathLike):
            return stock_load(f, map_location, pickle_module, **options)
        path = os.fsdecode(f)
        wait_for(path)
        with open_shared(path) as file:
            expect(lambda: file.size)
            with _ERRORS:
                kind = identify_file(file)
            is_misnamed = path.endswith(_SAFETENSORS_SUFFIX)
            if kind is Kind.SAFETENSORS or (is_misnamed and kind not in _TORCH_KINDS):
                mapped = maps_by_default() if mmap is None else mmap
                return load_all(path, Torch(_device(map_location)), mmap=mapped, check=check)
            with _ERRORS:
                archive = open_archive(file, path, kind, check)
                if archive and _wants_owned_data(map_location, mmap):
                    safe = use_weights_only(weights_only, pickle_module)
                    module = None if safe else pickle_module or pickle
                    return load_archive(archive, map_location, module, pickle_load_args)
            if is_misnamed:  # torch goes by the name.
                path = f"/proc/self/fd/{file._fileno()}"
            return stock_load(path, map_location, pickle_module, **options)


def _device(map_location: MapLocation) -> torch.device | str | None:
    """Where the tensors of a safetensors file go. They count as saved from the CPU."""
    if callable(map_location):
        raise RuntimeError("for safetensors, map_location must be a device, not a function")
    return map_location.get("cpu") if isinstance(map_location, dict) else map_location


def _wants_owned_data(map_location: MapLocation, mmap: bool | None) -> bool:
    return not (
        (maps_by_default() if mmap is None else mmap)
        or str(map_location).partition(":")[0] == "meta"
        or type(torch.empty(0, device="cpu")) is not torch.Tensor  # Under FakeTensorMode.
        or is_skipping_data()
    )
