"""The insides of torch.save and torch.load."""

from __future__ import annotations

import inspect
import io
import re
import warnings
from typing import Any

import torch
from torch import UntypedStorage
from torch.storage import TypedStorage

from . import pickles
from .entry_points import ORIGINALS
from .lookup import find

_config = find("torch.utils.serialization", "config")  # From 2.7.
_thread_state = find("torch.serialization", "_serialization_tls")
_load = find("torch.serialization", "_load")
_weights_only_module = find("torch", "_weights_only_unpickler")
_storage_dtypes = find("torch.storage", "_storage_type_to_dtype_map")
_LOAD_PARAMETERS = tuple(inspect.signature(_load).parameters) if _load else ()

# Without it, a load checks the whole file first and then leaves it to torch.load.
CAN_UNPICKLE = _weights_only_module is not None and (
    _LOAD_PARAMETERS[:3] == ("zip_file", "map_location", "pickle_module")
)
# What a pickle calls to make a tensor of any dtype, or None.
rebuild_tensor = find("torch._utils", "_rebuild_tensor_v3")

# The one way in which a weights-only pickle can name a function or class. Text may match too.
_GLOBAL = re.compile(rb"c([\w.\x80-\xff]{1,255}+)\n([\w.<>\x80-\xff]+)\n")
_BLIND_TO_VALUES = {
    "collections.OrderedDict",
    "torch.storage.UntypedStorage",
    pickles.REBUILD_PARAMETER,
    pickles.REBUILD_TYPED,
    pickles.REBUILD_UNTYPED,
    *pickles.STORAGE_DTYPES,
    *(str(each) for each in vars(torch).values() if type(each) is torch.dtype),
}


def _stock(name: str) -> Any:
    """From before a program could give torch's name to a call that leads back to us."""
    return ORIGINALS.get(f"torch.{name}") or getattr(torch.serialization, name)


stock_save, stock_load = _stock("save"), _stock("load")


def unpickle(reader: object, map_location: Any, pickle_module: Any, options: dict[str, Any]) -> Any:
    """torch.load, on an archive's reader. With no pickle_module, only weights are allowed."""
    if "weights_only" in _LOAD_PARAMETERS:  # Such a release validates sparse tensors only if told.
        options = options | {"weights_only": pickle_module is None}
    return _load(reader, map_location, pickle_module or _weights_only_module, **options)


def only_wraps_storages(pickled: bytes) -> bool:
    """Whether a weights-only load is sure not to look at the values in the storages."""
    names = (b".".join(each).decode("latin-1") for each in _GLOBAL.findall(pickled))
    return _BLIND_TO_VALUES.issuperset(names)


def maps_by_default() -> bool:
    """What torch.load takes `mmap=None` to mean."""
    return _config is not None and bool(_config.load.mmap)


def has_usual_alignment() -> bool:
    """Whether the program has left it to the saver where storages start."""
    return _config is None or getattr(_config.save, "storage_alignment", 64) == 64


def is_skipping_data() -> bool:
    """Whether the caller is within torch.serialization.skip_data()."""
    try:
        return bool(_thread_state.skip_data)
    except AttributeError:
        marker, saved = b"is this saved?", io.BytesIO()
        stock_save(torch.frombuffer(bytearray(marker), dtype=torch.uint8).untyped_storage(), saved)
        return marker not in saved.getvalue()


def unwrap_storage(typed: TypedStorage) -> tuple[UntypedStorage, Any]:
    """Its bytes, and the class that stands for its dtype in a pickle."""
    typed_: Any = typed
    try:
        storage, name = typed_._untyped_storage, typed_._pickle_storage_type()
    except AttributeError:
        with warnings.catch_warnings(action="ignore"):  # The public spellings are deprecated.
            storage, name = typed_.untyped(), typed_.pickle_storage_type()
    return storage, getattr(torch, name)


def storage_identity(storage: UntypedStorage) -> int:
    """Equal for the storages of views of one tensor, for as long as `storage` is kept."""
    return getattr(storage, "_cdata", None) or id(storage)


def dtype_of_storage_class(name: str) -> torch.dtype | None:
    """None if it is not known, and then only torch can load the tensor."""
    return _storage_dtypes().get(name) if _storage_dtypes else None
