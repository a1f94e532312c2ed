"""Taking an object apart into a pickle and its storages, and writing those as torch does."""

from __future__ import annotations

import ctypes
import io
import sys
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

from ..._compat.serialization import rebuild_tensor, storage_identity, unwrap_storage
from ..._disk.mapped import is_mapped
from ..._disk.tensor import DiskTensor, batches, load, to_stream, view_of, wrap
from ..._disk.view import memory_order, strides_like
from ..._formats.zip.writer import LARGE, Content, Pieces, ZipWriter
from ..._io.progress import expect
from ..._native import File
from ..._torch_memory import engine_reaches, locate

_BYTE_ORDER = Content.of_bytes(sys.byteorder.encode())
_VERSION = Content.of_bytes(b"3\n")

# What a record holds: a storage's bytes, or the values of a tensor on disk in row-major order.
Source = UntypedStorage | DiskTensor


class _ValuesOf(NamedTuple):
    """Takes the place of a storage in a DiskTensor's pickle."""

    tensor: DiskTensor


_STORAGE_TYPES = (TypedStorage, UntypedStorage, _ValuesOf)


class _StorageTable:
    """Numbers the storages that a pickle refers to."""

    def __init__(self) -> None:
        self.storages: list[Source] = []
        self._known: dict[object, tuple[str, torch.dtype]] = {}

    def persistent_id(self, obj: TypedStorage | UntypedStorage | _ValuesOf) -> tuple[object, ...]:
        if isinstance(obj, _ValuesOf):
            tensor = obj.tensor
            key = self._number(view_of(tensor).place(), tensor, torch.uint8)[0]
            return "storage", UntypedStorage, key, str(tensor.device), tensor.nbytes
        if isinstance(obj, TypedStorage):
            (storage, kind), dtype = unwrap_storage(obj), obj.dtype
            length = storage.nbytes() // dtype.itemsize
        else:
            storage, dtype, kind, length = obj, torch.uint8, UntypedStorage, obj.nbytes()
        key, first_dtype = self._number(storage_identity(storage), storage, dtype)
        if dtype != first_dtype and length:
            raise RuntimeError(
                f"torch's format cannot hold views of one storage as both {first_dtype} and "
                f"{dtype}: clone one of them"
            )
        return "storage", kind, key, torch.serialization.location_tag(storage), length

    def _number(
        self, identity: object, source: Source, dtype: torch.dtype
    ) -> tuple[str, torch.dtype]:
        known = self._known.setdefault(identity, (str(len(self._known)), dtype))
        if len(self._known) > len(self.storages):
            self.storages.append(source)
        return known


def _reduce_on_disk(tensor: DiskTensor) -> Any:
    """Pickle it as a plain tensor with a storage of its own, without reading it."""
    view = view_of(tensor)
    strides = tuple(strides_like(view.meta))
    order = memory_order(torch.empty_strided(tensor.shape, strides, device="meta"))
    storage = _ValuesOf(wrap(view.with_meta(view.meta.permute(order))))
    layout = 0, tuple(tensor.shape), strides
    return rebuild_tensor, (storage, *layout, tensor.requires_grad, OrderedDict(), tensor.dtype)


def pickle_apart(obj: object, module: Any, protocol: int) -> tuple[bytes, list[Source]]:
    """Pickle all but the storages, which the pickle refers to by their place in the list."""
    table = _StorageTable()
    stream = io.BytesIO()

    class Pickler(module.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> object:
            return self.table.persistent_id(obj) if isinstance(obj, _STORAGE_TYPES) else None

        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, DiskTensor) and rebuild_tensor:
                return _reduce_on_disk(obj)
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented

    # Not through a closure: a class is freed late, and would keep the storages until then.
    pickler = Pickler(stream, protocol=protocol)
    pickler.table = table
    pickler.dump(obj)
    return stream.getvalue(), table.storages


def tensor_of(source: UntypedStorage | Tensor) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)


def content_of(source: UntypedStorage | Tensor) -> Content:
    """A storage's bytes, or a dense tensor's values in row-major order."""
    if isinstance(source, DiskTensor):
        if source.nbytes >= LARGE:
            return Content(source, source.nbytes, None)
        (source,) = load([source], torch.device("cpu"))
    tensor = tensor_of(source)
    if not tensor.is_cpu and not engine_reaches(tensor.device):
        tensor = tensor.cpu()
    size = tensor.nbytes
    if size >= LARGE or not tensor.is_cpu:
        return Content(tensor, size, None)
    if tensor is source:
        tensor = _plain(tensor)
    # Copied, so that the bytes written later are those that were checksummed.
    return Content.of_bytes(ctypes.string_at(tensor.data_ptr(), size) if size else b"")


def _contents(
    sources: Sequence[UntypedStorage | Tensor], writer: ZipWriter
) -> Generator[Content, None, None]:
    """The tensors on disk are read as one stream, which runs ahead of the writes."""
    on_disk = {
        at: each
        for at, each in enumerate(sources)
        if isinstance(each, DiskTensor) and each.nbytes and writer.can_patch
    }

    def stream() -> Generator[Tensor, None, None]:
        with closing(batches(list(on_disk.values()), behind=1)) as remaining:
            for batch in remaining:
                yield from (piece for _, piece in batch)
                writer.release_earlier_sources()

    with closing(stream()) as pieces:
        for at, source in enumerate(sources):
            if at not in on_disk:
                yield content_of(source)
            elif (size := on_disk[at].nbytes) < LARGE:
                yield content_of(next(pieces))
            else:
                yield Content(Pieces(_first_bytes(pieces, size)), size, None)


def _first_bytes(pieces: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    while size:
        yield (piece := next(pieces))
        size -= piece.nbytes


def _streamed(source: UntypedStorage | Tensor) -> UntypedStorage | Tensor:
    if isinstance(source, UntypedStorage) and is_mapped(source):
        return to_stream(tensor_of(source))
    return source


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
    file: File, pickled: bytes, sources: Sequence[UntypedStorage | Tensor], byte_order: bool = True
) -> None:
    expect(lambda: sum(tensor_of(source).nbytes for source in sources))
    writer = ZipWriter(file)
    with closing(_contents(list(map(_streamed, sources)), writer)) as contents:
        writer.add_archive(records(pickled, contents, byte_order))
    writer.finish()
