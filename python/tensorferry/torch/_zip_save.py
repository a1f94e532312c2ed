"""Taking an object apart into a pickle and its storages, and writing those as torch does."""

from __future__ import annotations

import ctypes
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

from .._compat.serialization import storage_identity, unwrap_storage
from .._formats.zip_writer import LARGE, Content, ZipWriter
from .._native import File
from .._torch_memory import engine_reaches, locate

_BYTE_ORDER = Content.of_bytes(sys.byteorder.encode())
_VERSION = Content.of_bytes(b"3\n")
_STORAGE_TYPES = (TypedStorage, UntypedStorage)


class _StorageTable:
    """Numbers the storages that a pickle refers to."""

    def __init__(self) -> None:
        self.storages: list[UntypedStorage] = []
        self._known: dict[int, tuple[str, torch.dtype]] = {}

    def persistent_id(self, obj: TypedStorage | UntypedStorage) -> tuple[object, ...]:
        if isinstance(obj, TypedStorage):
            (storage, kind), dtype = unwrap_storage(obj), obj.dtype
            length = storage.nbytes() // dtype.itemsize
        else:
            storage, dtype, kind, length = obj, torch.uint8, UntypedStorage, obj.nbytes()
        identity = storage_identity(storage)
        key, first_dtype = self._known.setdefault(identity, (str(len(self._known)), dtype))
        if len(self._known) > len(self.storages):
            self.storages.append(storage)
        elif dtype != first_dtype and length:
            raise RuntimeError(
                f"torch's format cannot hold views of one storage as both {first_dtype} and "
                f"{dtype}: clone one of them"
            )
        return "storage", kind, key, torch.serialization.location_tag(storage), length


def pickle_apart(obj: object, module: Any, protocol: int) -> tuple[bytes, list[UntypedStorage]]:
    """Pickle all but the storages, which the pickle refers to by their place in the list."""
    table = _StorageTable()
    stream = io.BytesIO()

    class Pickler(module.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> object:
            return self.table.persistent_id(obj) if isinstance(obj, _STORAGE_TYPES) else None

    # Not through a closure: a class is freed late, and would keep the storages until then.
    pickler = Pickler(stream, protocol=protocol)
    pickler.table = table
    pickler.dump(obj)
    return stream.getvalue(), table.storages


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def content_of(source: UntypedStorage | Tensor) -> Content:
    """A storage's bytes, or a dense tensor's values in row-major order."""
    tensor = source if isinstance(source, Tensor) else bytes_of(source)
    if not tensor.is_cpu and not engine_reaches(tensor.device):
        tensor = tensor.cpu()
    size = tensor.nbytes
    if size >= LARGE or not tensor.is_cpu:
        return Content(tensor, size, None)
    if tensor is source:
        tensor = _plain(tensor)
    # Copied, so that the bytes written later are those that were checksummed.
    return Content.of_bytes(ctypes.string_at(tensor.data_ptr(), size) if size else b"")


def _plain(tensor: Tensor) -> Tensor:
    locate(tensor, False)  # Refuses a freed storage.
    return tensor.resolve_conj().resolve_neg().contiguous()


def records(
    pickled: bytes, storages: Iterable[Content], byte_order: bool = True
) -> Iterator[tuple[str, Content]]:
    # There is no .format_version: it would promise torch that offsets follow its own padding.
    yield "archive/data.pkl", Content.of_bytes(pickled)
    if byte_order:
        yield "archive/byteorder", _BYTE_ORDER
    for key, content in enumerate(storages):
        yield f"archive/data/{key}", content
    yield "archive/version", _VERSION


def write_checkpoint(
    file: File, pickled: bytes, storages: Iterable[Content], byte_order: bool = True
) -> None:
    writer = ZipWriter(file)
    writer.add_archive(records(pickled, storages, byte_order))
    writer.finish()
