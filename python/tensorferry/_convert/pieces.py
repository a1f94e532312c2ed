"""Cutting stored tensors into ranges of their files, and reading those ahead, checked."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from operator import mul
from typing import NamedTuple

from .._errors import ChecksumError
from .._formats.contents import Block, Chunk, StoredTensor
from .._io.batch import Checksum, in_groups, new_checksums
from .._io.memory import PAGE
from .._io.progress import expect
from .._io.scan import checksum_ranges
from .._io.strides import cut, dense_strides, spanned_items
from .._io.window import buffers, read_ahead
from .._native import SMALLEST_ZERO_COPY, Request

_PIECE_BYTES = 4 << 20
_GROUP_BYTES = 4 * (_PIECE_BYTES + PAGE)
_GROUP_PIECES = 2048
_GROUPS_AHEAD = 2


class Piece(NamedTuple):
    """A box of a tensor. Its axes are in the file's order, and its strides count bytes."""

    number: int  # Of the tensor.
    chunk: Chunk
    offset: int  # In the file.
    size: int  # From its first item to its last.
    shape: Sequence[int]
    strides: Sequence[int]
    place: int  # Of its first item, in the tensor's row-major bytes.
    steps: Sequence[int]  # Its strides there.
    checksum: Checksum | None  # Shared by the pieces that make up a block.
    ends_tensor: bool = False


def is_in_order(tensor: StoredTensor) -> bool:
    """Whether its pieces, one after another, are its row-major bytes."""
    steps = dense_strides(tensor.item_shape)
    return all(
        not chunk.sign_bytes and _is_run(chunk.shape, chunk.strides) and _is_run(chunk.shape, steps)
        for chunk in tensor.chunks
    )


def pieces_of(number: int, tensor: StoredTensor) -> Iterator[Piece]:
    last = None
    for chunk in sorted(tensor.chunks, key=lambda chunk: tuple(chunk.corner)):
        for piece in _cut_chunk(number, chunk, dense_strides(tensor.item_shape)):
            if last:
                yield last
            last = piece
    if last:
        yield last._replace(ends_tensor=True)


def _cut_chunk(number: int, chunk: Chunk, steps: Sequence[int]) -> Iterator[Piece]:
    axes, item = _widest_first(chunk), chunk.item_size
    shape, strides = [chunk.shape[a] for a in axes], [chunk.strides[a] for a in axes]
    byte_strides = [stride * item for stride in strides]
    byte_steps = [steps[axis] * item for axis in axes]
    offset, place = chunk.block.offset + chunk.start, sum(map(mul, chunk.corner, steps)) * item
    checksum = Checksum() if chunk.block.crc is not None and _is_whole_block(chunk) else None
    for index in cut(shape, _PIECE_BYTES // item, strides):
        corner = [each.start for each in index]
        box = [len(range(n)[each]) for n, each in zip(shape, index, strict=False)]
        box += shape[len(box) :]
        yield Piece(
            number,
            chunk,
            offset + sum(map(mul, corner, byte_strides)),
            spanned_items(box, strides) * item,
            box,
            byte_strides,
            place + sum(map(mul, corner, byte_steps)),
            byte_steps,
            checksum,
        )


def _widest_first(chunk: Chunk) -> list[int]:
    axes = [axis for axis, length in enumerate(chunk.shape) if length != 1]
    return sorted(axes, key=lambda axis: -chunk.strides[axis])


def _is_run(shape: Sequence[int], strides: Sequence[int]) -> bool:
    found = zip(shape, strides, dense_strides(shape), strict=True)
    return all(length == 1 or stride == dense for length, stride, dense in found)


def _is_whole_block(chunk: Chunk) -> bool:
    axes = _widest_first(chunk)
    shape, strides = [chunk.shape[a] for a in axes], [chunk.strides[a] for a in axes]
    size = spanned_items(shape, strides) * chunk.item_size
    return size == chunk.block.size and _is_run(shape, strides)


def check_shared_blocks(tensors: Iterable[StoredTensor]) -> None:
    """Check those of which tensors use only parts. The others are checked as they are read."""
    chunks = [c for tensor in tensors for c in tensor.chunks if c.block.crc is not None]
    whole = {chunk.block for chunk in chunks if _is_whole_block(chunk)}
    blocks = {chunk.block for chunk in chunks if all(chunk.shape)} - whole
    expect(lambda: sum(block.size for block in blocks))
    ordered = sorted(blocks, key=lambda block: (id(block.file), block.offset))
    for file, group in groupby(ordered, lambda block: block.file):
        own = list(group)
        found = checksum_ranges(file, [(block.offset, block.size) for block in own])
        for block, crc in zip(own, found, strict=True):
            _compare(block, crc)


def _compare(block: Block, crc: int) -> None:
    if crc != block.crc:
        raise ChecksumError(f"{block.label} is damaged: it does not match its checksum")


class PieceReader:
    def __init__(self) -> None:
        self._buffers = buffers(_GROUP_BYTES, _GROUPS_AHEAD)

    def read(
        self, pieces: Iterable[Piece]
    ) -> Generator[list[tuple[Piece, memoryview]], None, None]:
        """A group at a time, whose memory is used again once the next is asked for."""
        groups = in_groups(pieces, _room_for, _GROUP_BYTES, _GROUP_PIECES)
        with closing(read_ahead(map(self._start, groups), _GROUPS_AHEAD, counted=False)) as arrived:
            for group, checksums in arrived:
                found = (crc for each in checksums for crc in each)
                for (piece, _), crc in zip(group, found, strict=True):
                    if piece.checksum:
                        piece.checksum.add(crc, piece.size)
                        block = piece.chunk.block
                        if piece.offset + piece.size == block.offset + block.size:
                            _compare(block, piece.checksum.value)
                yield group

    def _start(
        self, pieces: list[Piece]
    ) -> tuple[Iterator[Request], tuple[list[tuple[Piece, memoryview]], list[Sequence[int]]]]:
        buffer, used, group = next(self._buffers), 0, []
        for piece in pieces:
            if piece.size >= SMALLEST_ZERO_COPY:  # Lined up with the file, it needs no copy.
                used += (piece.offset - used) % PAGE
            group.append((piece, buffer[used : used + piece.size]))
            used += piece.size
        checksums: list[Sequence[int]] = []

        def requests() -> Iterator[Request]:
            for file, run in groupby(group, lambda pair: pair[0].chunk.block.file):
                pairs = [(memory, piece.offset) for piece, memory in run]
                checksums.append(found := new_checksums(len(pairs)))
                yield file._read_checksummed(pairs, found)

        return requests(), (group, checksums)


def _room_for(piece: Piece) -> int:
    return piece.size + PAGE * (piece.size >= SMALLEST_ZERO_COPY)
