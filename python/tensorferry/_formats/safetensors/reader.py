"""Reading a safetensors file into memory that the caller provides."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Self, TypeVar

from ..._errors import ChecksumError, LoadErrors
from ..._io.batch import Batcher, Checksum, new_checksums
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
_TRUNCATION = LoadErrors(has_check=False)
# Few enough that the drive does not wait long for the first of them to be allocated.
_TENSORS_AT_ONCE = 512
_PIECE_BUFFER = 8 << 20
_PIECE_BUFFERS_AHEAD = 3


class SafetensorsReader:
    """An open file whose header has been checked. Without `check`, checksums are ignored."""

    def __init__(self, path: AnyPath, *, engine: Engine | None = None, check: bool = True) -> None:
        self.file = File(path, engine=engine)
        self._read_header(self.file, path, check)

    def _read_header(self, file: File, path: AnyPath, check: bool) -> None:
        self.path = os.fsdecode(path)
        try:
            with _TRUNCATION:
                header = read_header(file, self.path, check)
        except BaseException:
            file.close()
            raise
        self.entries = {entry.name: entry for entry in header.entries}
        self.metadata = header.metadata
        self.checksums = (
            None
            if header.checksums is None
            else dict(zip(self.entries, header.checksums, strict=True))
        )

    def file_with(self, ranges: Iterable[tuple[int, int]]) -> File:
        """The file from which to read each (offset, size)."""
        return self.file

    def start(
        self, entries: Sequence[Entry], memory: Iterable[Memory]
    ) -> tuple[Request, Sequence[int]]:
        """Start filling memory of each entry's size. Gives what `compare` needs afterwards."""
        file = self.file_with(_ranges(entries))
        pairs = [(into, entry.offset) for entry, into in zip(entries, memory, strict=True)]
        if self.checksums is None:
            return file.read_many(pairs), ()
        found = new_checksums(len(pairs))
        return file._read_checksummed(pairs, found), found

    def read(self, entries: Sequence[Entry], memory: Iterable[Memory]) -> None:
        """Fill memory of each entry's size, in one request, and check it."""
        with _TRUNCATION:
            request, found = self.start(entries, memory)
            wait_or_cancel(request)
        self.compare(entries, found)

    def read_new(
        self, entries: Sequence[Entry], allocate: Callable[[Sequence[Entry]], list[_Into]]
    ) -> list[_Into]:
        """As `read`, with the first tensors on their way while the others are allocated."""
        if len(entries) <= _TENSORS_AT_ONCE:
            memory = allocate(entries)
            self.read(entries, memory)
            return memory
        memory, found = [], []
        with _TRUNCATION, Window() as window:
            for at in range(0, len(entries), _TENSORS_AT_ONCE):
                group = entries[at : at + _TENSORS_AT_ONCE]
                memory += allocate(group)
                request, checksums = self.start(group, memory[at:])
                window.add([request])
                found.append(checksums)
            window.drain()
        self.compare(entries, [crc for checksums in found for crc in checksums])
        return memory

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
        if saved is None:
            return
        bad = [e.name for e, crc in zip(entries, found, strict=True) if crc != saved[e.name]]
        if bad:
            others = f" (and so are {len(bad) - 1:,} more)" if len(bad) > 1 else ""
            raise ChecksumError(
                f"{self.path}: tensor {shown(bad[0])} is damaged{others}: "
                "it does not match its checksum"
            )

    def close(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SharedReader(SafetensorsReader):
    """A reader for loads: it uses the page cache where others may want the same bytes.

    It outlives a `with` block, and any number can be open. `file` is only good for its size.
    """

    def __init__(self, path: AnyPath, *, check: bool = True, cached: bool = False) -> None:
        file = open_shared(path, cached)
        self._read_header(file, path, check)
        self._kept = KeptFile(file, cached=cached)

    @property
    def file(self) -> File:  # type: ignore[override]
        return self._kept.open(())

    def file_with(self, ranges: Iterable[tuple[int, int]]) -> File:
        return self._kept.open(ranges)

    def close(self) -> None:
        self._kept.close()

    def __exit__(self, *exception: object) -> None:
        pass


def _ranges(entries: Iterable[Entry]) -> Iterator[tuple[int, int]]:
    return map(by_offset, entries)
