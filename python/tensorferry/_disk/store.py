"""Storages in a swap store, which all that swap to the same directories share."""

from __future__ import annotations

import errno
import itertools
import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._io.memory import PAGE
from .._io.window import Window
from .._native import SMALLEST_ZERO_COPY, Engine, Request, Store, parse_size
from .limit import MemoryLimit
from .storage import DiskStorage, QueuingBacking, Span, host_bytes

if TYPE_CHECKING:
    from .._native import _Path

DEFAULT_MEMORY_LIMIT = 256 << 20
_SMALLEST_MEMORY_LIMIT = 64 << 10
# A store moves only whole values, so a storage is cut into values of this size.
CHUNK_BYTES = 4 << 20
# A small storage is padded to whole pages, so that writing it needs no read first.
_LARGEST_PADDED = SMALLEST_ZERO_COPY
_OVER_LIMIT = (
    "{action} reads {nbytes:,} bytes of a DiskTensor into memory, and memory_limit is {limit:,}; "
    "work on slices of it, or raise the limit"
)

Memory = Tensor | memoryview  # Contiguous bytes.

_keys = itertools.count()


def parse_memory_limit(limit: int | str) -> int:
    """Bytes, from a number or from text such as "256M"."""
    if isinstance(limit, str):
        try:
            size = parse_size(limit)
        except ValueError as error:
            raise ValueError(f"memory_limit: {error}") from None
    elif isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(
            f"memory_limit must be an int or text such as '256M', not {type(limit).__name__}"
        )
    else:
        size = operator.index(limit)
    if size < _SMALLEST_MEMORY_LIMIT:
        raise ValueError(
            f"memory_limit must be at least {_SMALLEST_MEMORY_LIMIT} bytes, not {size}"
        )
    return size


class _SharedStore:
    """It closes with its last user."""

    def __init__(self, store: Store, paths: list[str]) -> None:
        self.store = store
        self.folders = [os.path.realpath(path) for path in paths]
        self.reserved: dict[int, int] = {}  # By user.


_open: weakref.WeakValueDictionary[object, _SharedStore] = weakref.WeakValueDictionary()


def _share(swap_dir: _Path | Iterable[_Path], engine: Engine | None) -> _SharedStore:
    if swap_dir is None:
        raise TypeError("swap_dir must be a directory, or a list of them, not None")
    is_list = isinstance(swap_dir, Iterable) and not isinstance(swap_dir, str | bytes)
    paths = [os.fsdecode(path) for path in (swap_dir if is_list else [swap_dir])]  # type: ignore[arg-type, union-attr]
    try:
        places = tuple((stat.st_dev, stat.st_ino) for stat in map(os.stat, paths))
    except FileNotFoundError as error:
        # Making it here could fill the root disk, if a drive has not been mounted.
        reason = "swap_dir does not exist; mount its drive, or make the directory"
        raise FileNotFoundError(errno.ENOENT, reason, error.filename) from None
    key = (os.getpid(), engine, places)
    return _open.get(key) or _open.setdefault(key, _SharedStore(Store(paths, engine=engine), paths))


def folders_in_use() -> list[str]:
    """The swap directories of every store that is open."""
    return [folder for ref in _open.valuerefs() if (each := ref()) for folder in each.folders]


class Swap(MemoryLimit):
    """One user's swap directories and memory limit."""

    def __init__(
        self,
        swap_dir: _Path | Iterable[_Path],
        memory_limit: int | str,
        engine: Engine | None = None,
    ) -> None:
        super().__init__(parse_memory_limit(memory_limit), _OVER_LIMIT)
        self._shared = _share(swap_dir, engine)
        self.store, self.folders = self._shared.store, self._shared.folders

    def reserve_more(self, nbytes: int) -> None:
        """Hold disk space until this object goes, so that a lack of room shows now."""
        reserved = self._shared.reserved
        self.store.reserve(sum(list(reserved.values())) + nbytes)
        reserved[id(self)] = reserved.get(id(self), 0) + nbytes

    def __del__(self) -> None:
        if hasattr(self, "store") and self._shared.reserved.pop(id(self), 0):
            with suppress(OSError, ValueError):  # In a forked child.
                self.store.reserve(sum(list(self._shared.reserved.values())))

    def allocate(self, nbytes: int) -> DiskStorage:
        """A storage with a lock of its own."""
        backing = StoreBacking(self, "this DiskTensor", "make it again")
        backing.is_for_one_storage = True
        return backing.allocate(nbytes)


def is_padded(nbytes: int) -> bool:
    return nbytes <= _LARGEST_PADDED


def stored_size(nbytes: int) -> int:
    return nbytes + -nbytes % PAGE if is_padded(nbytes) else nbytes


def _chunks(nbytes: int, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
    """Where each chunk that meets a range of a storage begins and ends, padding included."""
    for begin in range(start - start % CHUNK_BYTES, nbytes if end is None else end, CHUNK_BYTES):
        is_last = begin + CHUNK_BYTES >= nbytes
        yield begin, stored_size(nbytes) if is_last else begin + CHUNK_BYTES


class StoreBacking(QueuingBacking):
    def __init__(self, swap: Swap, subject: str, remedy: str) -> None:
        super().__init__(swap, subject, remedy)
        self._store = swap.store

    def allocate(self, nbytes: int) -> DiskStorage:
        """It holds zeros, which take no room."""
        return DiskStorage(self, next(_keys), nbytes)

    def start(self, storage: DiskStorage, memory: Memory, *, writing: bool) -> Iterator[Request]:
        """Move all of a storage, in memory of its stored_size()."""
        move = self._store.put if writing else self._store.get
        for begin, end in _chunks(storage.nbytes):
            yield move((storage.key, begin), memory[begin:end])

    def read(self, spans: Sequence[Span], window: Window) -> None:
        for key, part, chunk, skip, _ in _by_chunk(spans, window):
            window.add(self._get(key, chunk))
            if chunk is not part:
                window.then(partial(part.copy_, chunk[skip : skip + len(part)]))

    def start_writing(self, spans: Sequence[Span], window: Window) -> None:
        for key, part, chunk, skip, is_all in _by_chunk(spans, window):
            if not is_all:
                window.add(self._get(key, chunk))
                window.drain()
            if chunk is not part:
                chunk[skip : skip + len(part)] = part
            window.add(map(self._store.put, [key], [chunk]))

    def _get(self, key: tuple[int, int], chunk: Tensor) -> Iterator[Request]:
        if key in self._store:
            yield self._store.get(key, chunk)
        else:
            chunk.zero_()

    def release(self, key: Any, nbytes: int) -> None:
        for begin, _ in _chunks(nbytes):
            with suppress(KeyError, OSError, ValueError):  # Never written, or in a forked child.
                del self._store[key, begin]


class _Part(NamedTuple):
    """A span's share of one chunk."""

    key: tuple[int, int]
    memory: Tensor
    chunk: Tensor  # Memory for the whole chunk: the same, or a bounce buffer.
    skip: int  # Where in the chunk it starts.
    is_all: bool  # Padding aside.


def _by_chunk(spans: Sequence[Span], window: Window) -> Iterator[_Part]:
    """Drains the window whenever its bounce buffers have added up."""
    bounced = 0
    for storage, offset, memory in spans:
        for begin, end in _chunks(storage.nbytes, offset, offset + len(memory)):
            part = chunk = memory[max(begin - offset, 0) : end - offset]
            if len(part) < end - begin:
                if bounced > CHUNK_BYTES:
                    window.drain()
                    bounced = 0
                chunk, bounced = host_bytes(end - begin), bounced + end - begin
            is_all = len(part) >= min(end, storage.nbytes) - begin
            yield _Part((storage.key, begin), part, chunk, max(offset - begin, 0), is_all)
