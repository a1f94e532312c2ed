"""Checksumming ranges of a file in bounded memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing

from .._native import File, Request, crc32_combine
from .batch import new_checksums
from .memory import PAGE
from .window import buffers, read_ahead

_BUFFER = 8 << 20
_BUFFERS_AHEAD = 3
_MOST_PIECES = 4096

# Which range a piece belongs to, and the piece's offset and size.
_Piece = tuple[int, int, int]


def checksum_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> array[int]:
    """The CRC-32 of each (offset, size). Fastest with the ranges in the file's order."""
    totals = new_checksums(len(ranges))
    spare = buffers(_BUFFER, _BUFFERS_AHEAD)

    def reads() -> Iterator[tuple[list[Request], tuple[list[_Piece], array[int]]]]:
        for (start, pieces), buffer in zip(_groups(ranges), spare, strict=False):
            pairs = [(buffer[at - start : at - start + size], at) for _, at, size in pieces]
            checksums = new_checksums(len(pairs))
            yield [file._read_checksummed(pairs, checksums)], (pieces, checksums)

    with closing(read_ahead(reads(), _BUFFERS_AHEAD)) as arrived:
        for pieces, checksums in arrived:
            for (index, _, size), checksum in zip(pieces, checksums, strict=True):
                totals[index] = crc32_combine(totals[index], checksum, size)
    return totals


def _groups(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, list[_Piece]]]:
    """Cut ranges into groups of pieces that lie apart, within _BUFFER bytes of a page's start."""
    pieces: list[_Piece] = []
    start = reached = 0
    for index, (offset, size) in enumerate(ranges):
        end = offset + size
        while offset < end:
            if pieces and not (reached <= offset < start + _BUFFER and len(pieces) < _MOST_PIECES):
                yield start, pieces
                pieces = []
            if not pieces:
                start = offset - offset % PAGE
            reached = min(end, start + _BUFFER)
            pieces.append((index, offset, reached - offset))
            offset = reached
    if pieces:
        yield start, pieces
