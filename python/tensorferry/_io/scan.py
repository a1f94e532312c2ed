"""Checksumming ranges of a file in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._native import File
from .batch import Batcher, Checksum
from .memory import PAGE
from .window import buffers

_BUFFER = 8 << 20
_BUFFERS_AHEAD = 3
_MOST_PIECES = 4096

# Which range a piece belongs to, and the piece's offset and size.
_Piece = tuple[int, int, int]


def checksum_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> list[int]:
    """The CRC-32 of each (offset, size). Fastest with the ranges in the file's order."""
    checksums, spare = [Checksum() for _ in ranges], buffers(_BUFFER, _BUFFERS_AHEAD)
    with Batcher(file, _BUFFERS_AHEAD) as reads:
        for (start, pieces), buffer in zip(_groups(ranges), spare, strict=False):
            for index, at, size in pieces:
                reads.append(buffer[at - start : at - start + size], at, size, checksums[index])
            reads.submit()
        reads.drain()
    return [checksum.value for checksum in checksums]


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
