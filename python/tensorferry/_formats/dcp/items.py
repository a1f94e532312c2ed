"""Opening the many small archives of a DCP data file, without a device request for each."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ..._errors import ChecksumError
from ..._io.memory import PAGE
from ..._io.window import read_ahead
from ..._native import File, Request, crc32, empty
from ..zip.layout import LOCAL_MAGIC
from ..zip.reader import Archive, Extent
from .folder import check_range

# Smaller items are read whole. Of others, only the ends, where all but the tensor's bytes are.
_SMALL = 256 << 10
_END_BYTES = 2 * PAGE
_GROUP_BYTES = 4 << 20


class Item(NamedTuple):
    """Where the metadata puts something. Its numbers are not yet checked."""

    name: str
    offset: object
    length: object


def extents(file: File, path: Path, items: Sequence[Item]) -> Generator[Extent, None, None]:
    """An extent for each item, in turn, with the next ones already on their way."""
    reads = (_start(file, group) for group in _groups(file, path, items))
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


def _groups(file: File, path: Path, items: Sequence[Item]) -> Iterator[list[tuple[str, int, int]]]:
    group: list[tuple[str, int, int]] = []
    held, file_size = 0, file.size
    for item in items:
        label = f"{path}: item {item.name!r}"
        offset, length = check_range(label, item.offset, item.length, file_size)
        group.append((label, offset, length))
        held += sum(size for _, size in _parts(offset, length))
        if held >= _GROUP_BYTES:
            yield group
            group, held = [], 0
    if group:
        yield group


def _parts(offset: int, length: int) -> list[tuple[int, int]]:
    if length <= _SMALL:
        return [(offset, length)]
    return [(offset, _END_BYTES), (offset + length - _END_BYTES, _END_BYTES)]


def _start(file: File, group: list[tuple[str, int, int]]) -> tuple[list[Request], list[Extent]]:
    parts = [_parts(offset, length) for _, offset, length in group]
    rest = memoryview(empty(sum(size for each in parts for _, size in each)))
    pairs, ready = [], []
    for (label, offset, length), own_parts in zip(group, parts, strict=True):
        held = []
        for start, size in own_parts:
            data, rest = rest[:size], rest[size:]
            held.append((start, data))
            pairs.append((data, start))
        ready.append(Extent(file, label, offset, length, held))
    return [file.read_many(pairs)], ready
