"""Checksumming ranges of a file in bounded memory."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle

from .._native import File, Request, crc32_combine, empty
from .._progress import wait
from .batch import new_checksums
from .memory import PAGE

_WINDOW = 8 << 20
_WINDOWS = 4
_MOST_PIECES = 4096

# Which range a piece belongs to, and the piece's offset and size.
_Piece = tuple[int, int, int]


def checksum_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> array[int]:
    """The CRC-32 of each (offset, size). Fastest with the ranges in the file's order."""
    totals = new_checksums(len(ranges))
    in_flight: deque[tuple[Request, list[_Piece], array[int]]] = deque()

    def collect() -> None:
        request, pieces, checksums = in_flight[0]
        wait(request)
        in_flight.popleft()
        for (index, _, size), checksum in zip(pieces, checksums, strict=True):
            totals[index] = crc32_combine(totals[index], checksum, size)

    buffers = cycle(memoryview(empty(_WINDOW)) for _ in range(_WINDOWS))
    try:
        for start, pieces in _windows(ranges):
            if len(in_flight) == _WINDOWS:
                collect()
            buffer = next(buffers)
            pairs = [(buffer[at - start : at - start + size], at) for _, at, size in pieces]
            checksums = new_checksums(len(pairs))
            in_flight.append((file._read_checksummed(pairs, checksums), pieces, checksums))
        while in_flight:
            collect()
    finally:
        for request, _, _ in in_flight:
            request.cancel()
    return totals


def _windows(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, list[_Piece]]]:
    """Cut ranges into groups of pieces that lie apart, within _WINDOW bytes of a page's start."""
    pieces: list[_Piece] = []
    start = reached = 0
    for index, (offset, size) in enumerate(ranges):
        end = offset + size
        while offset < end:
            if pieces and not (reached <= offset < start + _WINDOW and len(pieces) < _MOST_PIECES):
                yield start, pieces
                pieces = []
            if not pieces:
                start = offset - offset % PAGE
            reached = min(end, start + _WINDOW)
            pieces.append((index, offset, reached - offset))
            offset = reached
    if pieces:
        yield start, pieces
