"""Plain tensors whose memory is a private mapping of a file that has no name.

They act as any tensor does, but the kernel can drop their pages until they are changed. Nothing
writes to the file once it is mapped, so whoever streams one may read the file instead.
"""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, UntypedStorage

from .._io.batch import Batcher, Checksum
from .._io.memory import PAGE
from .._native import SMALLEST_ZERO_COPY, File
from .file import FileBacking
from .storage import DiskStorage
from .view import View, aligned, batches, memory_order, strides_like

_Key = TypeVar("_Key")

# A copy of up to this many bytes in all is better off in memory.
LARGEST_IN_MEMORY = 32 << 20
_ALIGNMENT = 64
# The top bits of an entry in pagemap are: present, swapped, a file's page.
_ABSENT, _THE_FILES = 0b000, 0b101


class _OnlyReading:
    """The Scratch of views that are streamed, and never computed on."""

    def __init__(self) -> None:
        self.memory_limit = 96 << 20
        self.folders: list[str] = []

    def allocate(self, nbytes: int) -> NoReturn:
        raise AssertionError("a view that is only read needs no room")

    def warn_if_over_limit(self, nbytes: int, action: str) -> None:
        pass


class ReadOnlyBacking(FileBacking):
    """For views that no user gets hold of, so that their values never change."""

    def __init__(self, file: File, *, counted: bool) -> None:
        super().__init__(file, _OnlyReading(), counted=counted)
        self.map = file._map


class _Origin(NamedTuple):
    memory: weakref.ref[memoryview]  # Which lives as long as the torch storage over it.
    storage: DiskStorage


_origins: dict[int, _Origin] = {}  # By address.
os.register_at_fork(after_in_child=_origins.clear)  # The files are the parent's to read.


class MappedCopy:
    """Room on disk for a copy of some views, none of them empty."""

    def __init__(self, views: Sequence[View], folders: Sequence[str]) -> None:
        """In the first folder that will have it. Raises OSError if none will."""
        self._views = views
        self._offsets, self._size = [0] * len(views), 0
        sizes = [view.meta.nbytes for view in views]
        # Step counts go together: they are read through the mapping, which faults in megabytes.
        for at, size in sorted(enumerate(sizes), key=lambda pair: pair[1] > _ALIGNMENT):
            self._size += -self._size % (PAGE if size >= SMALLEST_ZERO_COPY else _ALIGNMENT)
            self._offsets[at] = self._size
            self._size += size
        self._file = _reserve(folders, self._size)
        self.checksums = [Checksum() for _ in views]

    def fill(self) -> list[Tensor]:
        """The copies, on the CPU and laid out as clones. The caller has locked the views."""
        layouts = [_clone_layout(view.meta) for view in self._views]
        pairs = zip(self._views, layouts, strict=True)
        try:
            self._write([aligned([view], memory_order(layout))[0] for view, layout in pairs])
            whole = memoryview(self._file._map(self._size))
        except BaseException:
            with suppress(OSError):  # It would only repeat a failed write's error.
                self._file.close()
            raise
        backing = ReadOnlyBacking(self._file, counted=False)
        return [
            _tensor_over(whole, DiskStorage(backing, offset, layout.nbytes), layout)
            for offset, layout in zip(self._offsets, layouts, strict=True)
        ]

    def _write(self, sources: Sequence[View]) -> None:
        ends, limit = self._offsets.copy(), sources[0].storage.backing.scratch.memory_limit
        with (
            closing(batches(sources, limit, behind=1)) as remaining,
            Batcher(self._file, 1, writes=True, counted=False) as writes,
        ):
            for batch in remaining:
                for at, _, values in batch:
                    writes.append(values, ends[at], values.nbytes, self.checksums[at])
                    ends[at] += values.nbytes
                writes.submit()
            writes.drain()
        self._file.sync()  # Without direct I/O, this is where a failed write shows.


def _reserve(folders: Sequence[str], size: int) -> File:
    try:
        with tempfile.TemporaryFile(dir=folders[0], buffering=0) as unnamed:
            os.posix_fallocate(unnamed.fileno(), 0, size)
            return File(f"/proc/self/fd/{unnamed.fileno()}", "r+")
    except OSError as error:
        if len(folders) == 1:
            raise OSError(error.errno, error.strerror, folders[0]) from None
    return _reserve(folders[1:], size)


def _clone_layout(meta: Tensor) -> Tensor:
    return torch.empty_strided(meta.shape, strides_like(meta), dtype=meta.dtype, device="meta")


def _tensor_over(whole: memoryview, storage: DiskStorage, layout: Tensor) -> Tensor:
    memory = whole[storage.key : storage.key + storage.nbytes]
    flat = torch.frombuffer(memory, dtype=layout.dtype, count=len(memory) // layout.itemsize)
    address, forget = flat.data_ptr(), _origins.pop
    _origins[address] = _Origin(weakref.ref(memory, lambda _: forget(address, None)), storage)
    # Detached, it is a tensor in its own right and not a view of a flat one.
    return flat.as_strided(layout.shape, layout.stride(), layout.storage_offset()).detach()


def map_again(tensors: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
    """Copies that take no memory, of those that are in a file. Only one of each storage."""
    views: dict[DiskStorage, tuple[_Key, View]] = {}
    ends: dict[Any, int] = {}
    for key, tensor in tensors.items():
        if view := view_in_file(tensor):
            storage = view.storage
            views.setdefault(storage, (key, view))
            ends[storage.backing] = max(ends.get(storage.backing, 0), storage.key + storage.nbytes)
    wholes = {backing: memoryview(backing.map(end)) for backing, end in ends.items()}
    return {
        key: _tensor_over(wholes[storage.backing], storage, view.meta)
        for storage, (key, view) in views.items()
    }


def is_mapped(storage: UntypedStorage) -> bool:
    return bool(_origins) and storage.device.type == "cpu" and storage.data_ptr() in _origins


def view_in_file(tensor: Tensor) -> View | None:
    """Where its values are on disk, if it is of a MappedCopy and has not been changed."""
    if not _origins or type(tensor) is not Tensor or not tensor.is_cpu:
        return None
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.untyped_storage().data_ptr()
    origin = _origins.get(address)
    if not (origin and origin.memory() and _is_unchanged(address, origin.storage.nbytes)):
        return None
    items = origin.storage.nbytes // tensor.itemsize
    flat = torch.empty(items, dtype=tensor.dtype, device="meta")
    meta = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return View(origin.storage, meta, tensor.device)


def _is_unchanged(address: int, size: int) -> bool:
    """A write, by whatever means, gives the process its own page in place of the file's."""
    if not _page_kinds(id(_origins), 1) - {_ABSENT}:  # A sandbox may hide pagemap, or fake it.
        return False
    kinds = _page_kinds(address, size)
    return bool(kinds) and kinds <= {_ABSENT, _THE_FILES}


def _page_kinds(address: int, size: int) -> set[int]:
    """Empty if the kernel won't say."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    wanted = 8 * (last - first + 1)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), wanted, 8 * first)
    except OSError:
        return set()
    tops = set(entries[7 if sys.byteorder == "little" else 0 :: 8])
    return {top >> 5 for top in tops} if len(entries) == wanted else set()
