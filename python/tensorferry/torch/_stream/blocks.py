"""Reading a checkpoint's bytes, which are checked the first time that all of a block has come."""

from __future__ import annotations

import errno
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from ..._errors import ChecksumError
from ..._formats.contents import Block
from ..._io.batch import in_groups, new_checksums
from ..._io.scan import checksum_ranges
from ..._io.window import Window
from ..._native import File, crc32_combine

# The engine sends a longer request to the back of its queue, and the oldest is needed first.
_LONGEST_REQUEST = 16 << 20


class OpenFile:
    def __init__(self, file: File) -> None:
        self.file = file

    def refuse_if_changed(self) -> None:
        """Nobody else can reach a file that has no name."""


class CheckpointFile(OpenFile):
    """It stays open, so it outlasts a new file under its name."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file._fileno())
        return status.st_size, status.st_mtime_ns

    def refuse_if_changed(self) -> None:
        if self._current_stamp() != self._stamp:
            problem = "the checkpoint was cut short or overwritten while a model was reading it"
            raise OSError(errno.ESTALE, problem, self.file._name)


class _Seen(NamedTuple):
    start: int
    end: int
    crc: int | None  # Unknown if it came in pieces that overlap. The block is then read again.


def _join(first: _Seen, second: _Seen) -> _Seen:
    if second.end <= first.end:
        return first
    if first.end != second.start or first.crc is None or second.crc is None:
        return _Seen(first.start, second.end, None)
    crc = crc32_combine(first.crc, second.crc, second.end - second.start)
    return _Seen(first.start, second.end, crc)


class CheckedBlock:
    """A range of a file, and how much of its checksum has been seen."""

    def __init__(self, block: Block, file: OpenFile) -> None:
        self.file, self.offset, self._block = file, block.offset, block
        self.is_unchecked = block.crc is not None
        self._is_damaged = False
        self._seen: list[_Seen] = []  # In order, with gaps between them.

    def refuse_if_damaged(self) -> None:
        if self._is_damaged:
            raise ChecksumError(f"{self._block.label} is damaged: it does not match its checksum")

    def note(self, start: int, size: int, crc: int) -> None:
        """Pieces may come in any order, more than once, and overlap."""
        piece = _Seen(start, start + size, crc)
        first = bisect_left(self._seen, piece.start, key=attrgetter("end"))
        last = bisect_right(self._seen, piece.end, key=attrgetter("start"))
        touching = sorted([piece, *self._seen[first:last]], key=lambda at: (at.start, -at.end))
        joined = reduce(_join, touching)
        self._seen[first:last] = [joined]
        if joined.end - joined.start == self._block.size:
            found = joined.crc
            if found is None:
                [found] = checksum_ranges(self.file.file, [(self.offset, self._block.size)])
            self._is_damaged = found != self._block.crc
            self.is_unchecked = False


class Run(NamedTuple):
    """Bytes that lie together in a block."""

    block: CheckedBlock
    start: int
    size: int


class _Read(NamedTuple):
    block: CheckedBlock
    start: int
    memory: Tensor


def within(runs: Iterable[Run], start: int, size: int) -> Iterator[Run]:
    """A range of the bytes that the runs make, end to end."""
    for run in runs:
        first, last = max(start, 0), min(start + size, run.size)
        if first < last:
            yield Run(run.block, run.start + first, last - first)
        start -= run.size


def start_reading(
    targets: Iterable[tuple[Iterable[Run], Tensor]], window: Window, *, checked: bool = True
) -> None:
    """Each uint8 tensor holds its runs, end to end, once the window is drained."""
    by_file = defaultdict(list)
    for runs, memory in targets:
        for read in _cut(runs, memory):
            by_file[read.block.file].append(read)
    for file, reads in by_file.items():
        for group in in_groups(reads, lambda read: len(read.memory), _LONGEST_REQUEST):
            pairs = [(memory, block.offset + start) for block, start, memory in group]
            if checked and any(read.block.is_unchecked for read in group):
                found = new_checksums(len(group))
                requests = map(file.file._read_checksummed, [pairs], [found])
                window.add(requests, then=[partial(_check, group, found)])
            else:
                window.add(map(file.file.read_many, [pairs]), then=[partial(_check, group, ())])
        window.then(file.refuse_if_changed)


def _cut(runs: Iterable[Run], memory: Tensor) -> Iterator[_Read]:
    """At round offsets in the file, where a cut adds no partial page."""
    at = 0
    for block, start, size in runs:
        end = start + size
        while start < end:
            length = min(end - start, _LONGEST_REQUEST - (block.offset + start) % _LONGEST_REQUEST)
            yield _Read(block, start, memory[at : at + length])
            start, at = start + length, at + length


def _check(reads: Sequence[_Read], checksums: Sequence[int]) -> None:
    for (block, start, memory), crc in zip(reads, checksums, strict=False):
        if block.is_unchecked:
            block.note(start, len(memory), crc)
    for read in reads:
        read.block.refuse_if_damaged()
