"""Writing uncompressed zip archives, one after another, to a new file."""

from __future__ import annotations

import struct
from array import array
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..._io.batch import checksums_ahead, new_checksums, write_checksummed
from ..._io.memory import PAGE
from ..._io.progress import wait
from ..._native import File, Request, crc32, crc32_combine
from ..._torch_memory import is_on_disk, pieces_of
from . import layout
from .layout import MOST_16, MOST_32

if TYPE_CHECKING:
    from ..._native import _Memory

# From here up a record may go straight to the device, and patching its CRC in costs little.
LARGE = 256 << 10
_ALIGNMENT = 64  # What torch's mmap loads give tensors.
_BATCH_BYTES = 256 << 20
_BATCH_COPIED_BYTES = 8 << 20
_BATCH_SEGMENTS = 2048
_BATCHES_IN_FLIGHT = 2
_VERSION, _VERSION_64 = 20, 45
_DATE = (1 << 5) | 1  # 1980-01-01, the first that there is, so that equal saves give equal files.
_CRC = struct.Struct("<I")


class Content(NamedTuple):
    """A record's bytes. With no `crc`, the writer works it out."""

    source: _Memory
    size: int
    crc: int | None

    @classmethod
    def of_bytes(cls, data: bytes | memoryview) -> Content:
        return cls(data, len(data), crc32(data))


class _Unknown(NamedTuple):
    """A CRC still to come: where it will appear, and the file offsets that it belongs at."""

    checksums: array[int]
    segment: int
    places: list[int]


class ZipWriter:
    """Appends to an empty file. Sources are borrowed until `finish`, or until the file closes."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._can_patch = not file._in_order
        self._position = 0
        self._batch: list[tuple[_Memory, int]] = []
        self._batch_start = 0
        self._batch_copied = 0  # In `bytes` objects, which only the batch may be keeping alive.
        self._borrows = False
        self._checksums = new_checksums(0)
        self._in_flight: deque[Request] = deque()
        self._unknown: list[_Unknown] = []

    def add_bytes(self, data: bytes | memoryview) -> tuple[int, int]:
        """Append bytes that belong to no archive. Gives their offset and size."""
        start = self._position
        self._append(data, len(data))
        self._submit_if_full()
        return start, len(data)

    def add_archive(self, records: Iterable[tuple[str, Content]]) -> tuple[int, int]:
        """Append a whole archive. Gives its offset and size."""
        start = self._position
        directory = bytearray()
        unknown_in_directory = []
        count = 0
        for text, (source, size, crc) in records:
            if crc is None and not self._can_patch:
                crc = self._checksum_ahead(source, size)
            name, header_at = text.encode(), self._position
            header = _local_header(name, size, crc or 0, header_at)
            self._append(header, len(header))
            if (
                size >= LARGE
            ):  # Batches that meet on a page's boundary need not wait for each other.
                self._submit_if_full()
            if is_on_disk(source):
                checksums, segment = array("I", [self._write_pieces(source)]), 0
            else:
                checksums, segment = self._checksums, len(self._batch)
                self._append(source, size)
            if crc is None:
                places = [header_at + layout.LOCAL_CRC_AT]
                self._unknown.append(_Unknown(checksums, segment, places))
                unknown_in_directory.append((places, len(directory) + layout.CENTRAL_CRC_AT))
            if size < LARGE:
                self._submit_if_full(most_bytes=2 * _BATCH_BYTES)
            directory += _central_header(name, size, crc or 0, header_at - start)
            count += 1

        for places, offset in unknown_in_directory:
            places.append(self._position + offset)
        directory += _end_records(count, len(directory), self._position - start)
        self._append(bytes(directory), len(directory))
        return start, self._position - start

    def release_sources(self) -> None:
        """Return once every source so far is free to change."""
        if self._borrows:
            self._drain()

    def finish(self) -> None:
        """Return once every byte has been written."""
        self._drain()
        patches = [
            (_CRC.pack(checksums[segment]), place)
            for checksums, segment, places in self._unknown
            for place in places
        ]
        self._file.write_many(patches).wait()

    def _checksum_ahead(self, source: _Memory, size: int) -> int:
        crc = 0
        for piece in pieces_of(source):
            length = size if piece is source else piece.nbytes
            crc = crc32_combine(crc, checksums_ahead(self._file, [piece], [length])[0], length)
        return crc

    def _write_pieces(self, source: _Memory) -> int:
        """Stream a tensor from disk, and give its CRC."""
        self._drain()
        crc = 0
        for piece in pieces_of(source):
            (more,) = write_checksummed(self._file, [(piece, self._position)])
            crc = crc32_combine(crc, more, piece.nbytes)
            self._batch_start = self._position = self._position + piece.nbytes
        return crc

    def _append(self, source: _Memory, size: int) -> None:
        self._batch.append((source, self._position))
        self._position += size
        if isinstance(source, bytes):
            self._batch_copied += size
        else:
            self._borrows = True

    def _drain(self) -> None:
        self._submit()
        while self._in_flight:
            wait(self._in_flight.popleft())
        self._borrows = False

    def _submit_if_full(self, most_bytes: int = _BATCH_BYTES) -> None:
        """Batches let the device start early, and let go of sources that are temporary copies."""
        size = self._position - self._batch_start
        if (
            size >= most_bytes
            or self._batch_copied >= _BATCH_COPIED_BYTES
            or len(self._batch) >= _BATCH_SEGMENTS
        ):
            self._submit()

    def _submit(self) -> None:
        if self._unknown and self._unknown[-1].checksums is self._checksums:
            self._checksums.extend(new_checksums(len(self._batch)))
            self._in_flight.append(self._file._write_checksummed(self._batch, self._checksums))
        else:
            self._in_flight.append(self._file.write_many(self._batch))
        self._batch, self._batch_start, self._checksums = [], self._position, new_checksums(0)
        self._batch_copied = 0
        if len(self._in_flight) > _BATCHES_IN_FLIGHT:
            wait(self._in_flight.popleft())


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", layout.ZIP64_TAG, 8 * len(values), *values)


def _local_header(name: bytes, size: int, crc: int, file_offset: int) -> bytes:
    extra = _zip64_field(size, size) if size >= MOST_32 else b""
    version, size = (_VERSION_64, MOST_32) if extra else (_VERSION, size)
    unpadded_end = file_offset + layout.LOCAL.size + len(name) + len(extra) + layout.EXTRA.size
    padding = -unpadded_end % (PAGE if size >= LARGE else _ALIGNMENT)
    extra += layout.EXTRA.pack(layout.PADDING_TAG, padding) + bytes(padding)
    fields = (version, 0, layout.STORED, 0, _DATE, crc, size, size, len(name), len(extra))
    return layout.LOCAL.pack(layout.LOCAL_MAGIC, *fields) + name + extra


def _central_header(name: bytes, size: int, crc: int, offset: int) -> bytes:
    version, extra = _VERSION, b""
    if size >= MOST_32 or offset >= MOST_32:
        version = _VERSION_64
        extra = _zip64_field(*(value for value in (size, size, offset) if value >= MOST_32))
        size, offset = min(size, MOST_32), min(offset, MOST_32)
    fields = (version, version, 0, layout.STORED, 0, _DATE, crc, size, size, len(name), len(extra))
    return layout.CENTRAL.pack(layout.CENTRAL_MAGIC, *fields, 0, 0, 0, 0, offset) + name + extra


def _end_records(count: int, size: int, offset: int) -> bytes:
    short_count = min(count, MOST_16)
    fields = (short_count, short_count, min(size, MOST_32), min(offset, MOST_32))
    end = layout.END.pack(layout.END_MAGIC, 0, 0, *fields, 0)
    if count < MOST_16 and size + offset < MOST_32:
        return end
    preamble = (layout.END64_MAGIC, layout.END64.size - 12, _VERSION_64, _VERSION_64, 0, 0)
    locator = layout.LOCATOR.pack(layout.LOCATOR_MAGIC, 0, offset + size, 1)
    return layout.END64.pack(*preamble, count, count, size, offset) + locator + end
