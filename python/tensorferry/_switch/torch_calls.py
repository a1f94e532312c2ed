"""The routes of torch.save and torch.load."""

from __future__ import annotations

import pickle
from typing import Any

from .._compat.serialization import has_usual_alignment, maps_by_default
from .._errors import ChecksumError, FormatError, LoadErrors, also
from .._formats.kinds import Kind, identify_file
from .._formats.zip.reader import Archive, Extent
from .._formats.zip.verify import check_records
from .._native import open_shared
from ..torch import _zip
from ..torch._zip.mapped import mapping_optimizer_state
from .routes import Declined, existing_file, path_of


def save(
    original: Any,
    /,
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    path, is_zip = path_of(f), _use_new_zipfile_serialization
    if not has_usual_alignment():
        raise Declined("storage_alignment is set")
    try:
        _zip.save(obj, path, pickle_module, pickle_protocol, is_zip, _disable_byteorder_record)
    except OSError as error:
        if not is_zip or error.errno is None:
            raise
        raise also(error, "builtins.RuntimeError") from None


def load(
    original: Any,
    /,
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_options: Any,
) -> Any:
    if unknown := pickle_options.keys() - {"encoding", "errors", "fix_imports"}:
        raise Declined(f"{min(unknown)} is not an argument that we know")
    path = existing_file(f)
    if path.endswith(".safetensors"):
        raise Declined("torch goes by the name, and may call safetensors")
    options = {"weights_only": weights_only, "mmap": mmap, **pickle_options}
    try:
        _check_if_mapped(path, map_location, mmap)
        with mapping_optimizer_state():
            return _zip.load(path, map_location, pickle_module, **options)
    except ChecksumError:
        raise
    except FormatError as error:  # torch raises either, according to where a file was cut.
        raise also(error, "builtins.OSError") from None


def _check_if_mapped(path: str, map_location: Any, mmap: bool | None) -> None:
    is_mapped = maps_by_default() if mmap is None else mmap
    with open_shared(path, bool(is_mapped)) as file, LoadErrors():
        if identify_file(file) is not Kind.ZIP:
            raise Declined(f"{path} is not a zip archive")
        if is_mapped and str(map_location) != "meta":
            check_records(Archive(Extent(file, path, 0, file.size)))
