"""Reading a safetensors file into memory that the caller provides."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Self, TypeVar

from ..._errors import ChecksumError, LoadErrors
from ..._io.batch import Batcher, Checksum, new_checksums, read_checksummed
from ..._io.kept_file import KeptFile
from ..._io.memory import PAGE
from ..._io.scan import checksum_ranges
from ..._io.whole_file import wait_or_cancel
from ..._io.window import Window, buffers
from ..._native import Engine, File, Request, open_shared
from ..._types import AnyPath, Memory
from ..kinds import shown
from .dtypes import BITS
from .header import Entry, read_header

_Into = TypeVar("_Into", bound=Memory)

by_offset = attrgetter("offset", "size")
name_of = attrgetter("name")
offset_of = attrgetter("offset")
_TRUNCATION = LoadErrors(has_check=False)
# Few enough that the drive does not wait long for the first of them to be allocated.
_TENSORS_AT_ONCE = 512
_PIECE_BUFFER = 8 << 20
_PIECE_BUFFERS_AHEAD = 3


class SafetensorsReader:
    """An open file whose header has been checked. Without `check`, checksums are ignored."""

    def __init__(self, path: AnyPath, *, engine: Engine | None = None, check: bool = True) -> None:
        self._file = File(path, engine=engine)
        self._take_header(self._file, path, check)

    def _take_header(self, file: File, path: AnyPath, check: bool) -> None:
        self.path = os.fsdecode(path)
        try:
            with _TRUNCATION:
                entries, self.metadata, checksums = read_header(file, self.path, check)
        except BaseException:
            file.close()
            raise
        self.entries = dict(zip(map(name_of, entries), entries, strict=True))
        self.checksums = (
            None if checksums is None else dict(zip(self.entries, checksums, strict=True))
        )

    @property
    def file(self) -> File:
        return self.file_with(())

    def file_with(self, ranges: Iterable[tuple[int, int]]) -> File:
        """The file from which to read each (offset, size)."""
        return self._file

    def read(self, entries: Sequence[Entry], memory: Iterable[Memory]) -> None:
        """Fill memory of each entry's size, in one request, and check it."""
        pairs = [(into, entry.offset) for entry, into in zip(entries, memory, strict=True)]
        with _TRUNCATION:
            file = self.file_with(_ranges(entries))
            if self.checksums is None:
                wait_or_cancel(file.read_many(pairs))
            else:
                self.compare(entries, read_checksummed(file, pairs))

    def start_new(
        self, entries: Sequence[Entry], arrays: Sequence[Memory]
    ) -> tuple[Request, Sequence[int]]:
        """Start filling arrays that nobody has seen yet. Gives what `compare` needs afterwards."""
        found = None if self.checksums is None else new_checksums(len(entries))
        file = self.file_with(_ranges(entries))
        return file._read_new(arrays, map(offset_of, entries), found), found or ()

    def read_new(
        self, entries: Sequence[Entry], allocate: Callable[[Sequence[Entry]], list[_Into]]
    ) -> list[_Into]:
        """As `read`, with the first tensors on their way while the others are allocated."""
        if len(entries) <= _TENSORS_AT_ONCE:
            arrays = allocate(entries)
            request, found = self.start_new(entries, arrays)
            wait_or_cancel(request)
            self.compare(entries, found)
            return arrays
        arrays, founds = [], []
        with Window() as window:
            for at in range(0, len(entries), _TENSORS_AT_ONCE):
                group = entries[at : at + _TENSORS_AT_ONCE]
                arrays += allocate(group)
                request, found = self.start_new(group, arrays[at:])
                window.add([request])
                founds.append(found)
            window.drain()
        self.compare(entries, list(chain.from_iterable(founds)))
        return arrays

    def read_pieces(
        self, entries: Sequence[Entry], take: Callable[[int, int, memoryview], object]
    ) -> None:
        """Pass the tensors through a few buffers, in whole items, and check them at the end.

        `take` gets the entry's index, where in the tensor the bytes belong, and the bytes.
        """
        checksums = [Checksum() for _ in entries]
        spare = buffers(_PIECE_BUFFER, _PIECE_BUFFERS_AHEAD)
        with _TRUNCATION, Batcher(self.file_with(_ranges(entries)), _PIECE_BUFFERS_AHEAD) as reads:
            buffer, used = next(spare), 0
            for index, entry in enumerate(entries):
                item_size, done = max(1, BITS[entry.dtype] // 8), 0
                checksum = None if self.checksums is None else checksums[index]
                while done < entry.size:
                    if used > _PIECE_BUFFER - 2 * PAGE:
                        reads.submit()
                        buffer, used = next(spare), 0
                    # Lined up with the file, which saves a copy, if that aligns the items.
                    offset = entry.offset + done
                    used += -used % item_size if offset % item_size else (offset - used) % PAGE
                    piece = buffer[used : used + entry.size - done]
                    reads.append(piece, offset, len(piece), checksum)
                    reads.then(partial(take, index, done, piece))
                    used, done = used + len(piece), done + len(piece)
            reads.drain()
        self.compare(entries, [checksum.value for checksum in checksums])

    def check(self, entries: Iterable[Entry] | None = None) -> None:
        """Read tensors, by default all, in bounded memory, and compare any checksums."""
        entries = sorted(self.entries.values() if entries is None else entries, key=by_offset)
        ranges = list(_ranges(entries))
        with _TRUNCATION:
            self.compare(entries, checksum_ranges(self.file_with(ranges), ranges))

    def compare(self, entries: Sequence[Entry], found: Sequence[int]) -> None:
        saved = self.checksums
        if saved is None or list(found) == list(map(saved.get, map(name_of, entries))):
            return
        bad = [e.name for e, crc in zip(entries, found, strict=True) if crc != saved[e.name]]
        others = f" (and so are {len(bad) - 1:,} more)" if len(bad) > 1 else ""
        raise ChecksumError(
            f"{self.path}: tensor {shown(bad[0])} is damaged{others}: "
            "it does not match its checksum"
        )

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SharedReader(SafetensorsReader):
    """It uses the page cache where others may want the same bytes or, with `cached`, always."""

    def __init__(self, path: AnyPath, check: bool = True, cached: bool = False) -> None:
        self._file = open_shared(path, cached)
        self._take_header(self._file, path, check)


class KeptReader(SafetensorsReader):
    """As SharedReader, but any number can be open. `file` is only good for its size."""

    def __init__(self, path: AnyPath, check: bool = True, cached: bool = False) -> None:
        file = open_shared(path, cached)
        self._take_header(file, path, check)
        self._kept = KeptFile(file, cached=cached)

    def file_with(self, ranges: Iterable[tuple[int, int]]) -> File:
        return self._kept.open(ranges)

    def close(self) -> None:
        self._kept.close()


def _ranges(entries: Iterable[Entry]) -> Iterator[tuple[int, int]]:
    return map(by_offset, entries)
