"""The pickle of a lone dense tensor, which is what nearly every item of a checkpoint has."""

from __future__ import annotations

import functools
import io
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import pickles, serialization
from .._formats.zip.outline import Inert, Storage, outline
from .._io.strides import dense_strides


class RecordView(NamedTuple):
    """A tensor as it lies in a record. The offset and the strides count items."""

    record: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


@functools.lru_cache(1024)
def row_major_pickle(dtype: torch.dtype, shape: torch.Size) -> bytes:
    """Describe a contiguous tensor in record data/0, so that a view is saved without a clone."""
    strides = dense_strides(shape)
    storage = object()

    class Described:
        def __reduce__(self) -> tuple[Any, ...]:
            hooks: OrderedDict[int, Any] = OrderedDict()
            arguments = (storage, 0, tuple(shape), tuple(strides), False, hooks, dtype)
            return serialization.rebuild_tensor, arguments

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            size = shape.numel() * dtype.itemsize
            return ("storage", torch.UntypedStorage, "0", "cpu", size) if obj is storage else None

    stream = io.BytesIO()
    Pickler(stream, 2).dump(Described())
    return stream.getvalue()


@functools.lru_cache(1024)
def view_in(pickled: bytes) -> RecordView | None:
    """None for anything else, which is left to torch to load or refuse."""
    try:
        call = outline(pickled, "")
    except ValueError:
        return None
    if not isinstance(call, Inert):
        return None
    match call.maker, call.arguments:
        case pickles.REBUILD_TYPED, (Storage() as storage, *layout, _, _):
            dtype = _dtype_of_storage(storage)
        case pickles.REBUILD_UNTYPED, (Storage() as storage, *layout, _, _, named):
            dtype = vars(torch).get(_torch_name(named))
        case _:
            return None
    match storage.arguments, layout:
        case (_, _, str(key), _, _), (int(offset), tuple(shape), tuple(strides)) if (
            isinstance(dtype, torch.dtype)
            and len(shape) == len(strides)
            and all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
        ):
            return RecordView(f"data/{key}", dtype, offset, shape, strides)
    return None


def _dtype_of_storage(storage: Storage) -> object:
    name = _torch_name(storage.arguments[1]) if len(storage.arguments) > 1 else ""
    return serialization.dtype_of_storage_class(name)


def _torch_name(named: object) -> str:
    return str(getattr(named, "maker", "")).removeprefix("torch.")
