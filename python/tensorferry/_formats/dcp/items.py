"""Opening the many small archives of a DCP data file, without a device request for each."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ..._errors import ChecksumError, FormatError
from ..._io.batch import in_groups
from ..._io.memory import PAGE
from ..._io.window import read_ahead
from ..._native import SMALLEST_ZERO_COPY, File, Request, crc32, empty
from ..zip.layout import LOCAL_MAGIC
from ..zip.reader import Archive, Extent

# Smaller items are read whole. Of others, only the ends, where all but the tensor's bytes are.
_SMALL = SMALLEST_ZERO_COPY
_END_BYTES = 2 * PAGE
_GROUP_BYTES = 4 << 20

# An item's label, offset and length.
_Range = tuple[str, int, int]


class Item(NamedTuple):
    """Where the metadata puts something. Its numbers are not yet checked."""

    name: str
    offset: object
    length: object


def extents(file: File, path: Path, items: Sequence[Item]) -> Generator[Extent, None, None]:
    """An extent for each item, in turn, with the next ones already on their way."""
    file_size = file.size
    ranges = (_range_of(path, item, file_size) for item in items)
    reads = (_start(file, group) for group in in_groups(ranges, _held_bytes, _GROUP_BYTES))
    with closing(read_ahead(reads, 1)) as arrived:
        for ready in arrived:
            yield from ready


def read_bytes_item(extent: Extent, crc: object) -> memoryview:
    """An item that is not a tensor, checked by our CRC or, as torch saves it, by its own."""
    data = extent.read(extent.start, extent.end - extent.start)
    if crc is not None:
        if crc != crc32(data):
            raise ChecksumError(f"{extent.label} does not match its checksum")
    elif bytes(data[:4]) == LOCAL_MAGIC:
        archive = Archive(Extent(extent.file, extent.label, 0, len(data), [(0, data)]))
        for name in () if archive.is_compressed else archive.records:
            archive.read(name)
    return data


def _range_of(path: Path, item: Item, file_size: int) -> _Range:
    label, offset, length = f"{path}: item {item.name!r}", item.offset, item.length
    if not (isinstance(offset, int) and isinstance(length, int) and offset >= 0 and length >= 0):
        raise FormatError(f"{label}: its metadata gives it no proper place")
    if offset + length > file_size:
        raise FormatError(
            f"{label}: it ends at byte {offset + length:,}, but the file has only {file_size:,}"
        )
    return label, offset, length


def _held_bytes(where: _Range) -> int:
    return sum(size for _, size in _parts(*where[1:]))


def _parts(offset: int, length: int) -> list[tuple[int, int]]:
    if length <= _SMALL:
        return [(offset, length)]
    return [(offset, _END_BYTES), (offset + length - _END_BYTES, _END_BYTES)]


def _start(file: File, group: list[_Range]) -> tuple[list[Request], list[Extent]]:
    rest = memoryview(empty(sum(map(_held_bytes, group))))
    pairs, ready = [], []
    for label, offset, length in group:
        held = []
        for start, size in _parts(offset, length):
            data, rest = rest[:size], rest[size:]
            held.append((start, data))
            pairs.append((data, start))
        ready.append(Extent(file, label, offset, length, held))
    return [file.read_many(pairs)], ready
