"""Writing uncompressed zip archives, one after another, to a new file."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._io.batch import Batcher, Checksum, checksums_ahead
from ..._io.memory import PAGE
from ..._native import SMALLEST_ZERO_COPY, File, crc32
from ..._torch_memory import is_on_disk, pieces_of
from ..._types import Memory
from . import layout
from .layout import MOST_16, MOST_32

# From here up a record may go straight to the device, and patching its CRC in costs little.
LARGE = SMALLEST_ZERO_COPY
_ALIGNMENT = 64  # What torch's mmap loads give tensors.
_BATCH_BYTES = 256 << 20
_BATCH_COPIED_BYTES = 8 << 20
_BATCH_SEGMENTS = 2048
_BATCHES_IN_FLIGHT = 2
_VERSION, _VERSION_64 = 20, 45
_DATE = (1 << 5) | 1  # 1980-01-01, the first that there is, so that equal saves give equal files.
_CRC = struct.Struct("<I")


class Pieces(NamedTuple):
    """Bytes that can be taken once, for a writer that `can_patch`. They are borrowed."""

    pieces: Iterable[Any]


class Content(NamedTuple):
    """A record's bytes. With no `crc`, the writer works it out."""

    source: Memory | Pieces
    size: int
    crc: int | None

    @classmethod
    def of_bytes(cls, data: bytes | memoryview) -> Content:
        return cls(data, len(data), crc32(data))


class ZipWriter:
    """Appends to an empty file. Sources are borrowed until `finish`, or until the file closes."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.can_patch = not file._in_order
        self._position = 0
        self._writes = Batcher(file, _BATCHES_IN_FLIGHT, writes=True)
        self._borrows = False
        self._patches: list[tuple[Checksum, int]] = []  # CRCs still to come, with their offsets.

    def add_bytes(self, data: bytes | memoryview) -> tuple[int, int]:
        """Append bytes that belong to no archive. Gives their offset and size."""
        start = self._position
        self._append(data, len(data))
        self._submit_if_full(_BATCH_BYTES)
        return start, len(data)

    def add_archive(self, records: Iterable[tuple[str, Content]]) -> tuple[int, int]:
        """Append a whole archive. Gives its offset and size."""
        start = self._position
        directory = bytearray()
        patches_in_directory = []
        count = 0
        for text, (source, size, crc) in records:
            if crc is None and not self.can_patch:
                crc = self._checksum_ahead(source, size)
            name, header_at = text.encode(), self._position
            header = _local_header(name, size, crc or 0, header_at)
            self._append(header, len(header))
            # Batches end before a large record if they can: those that meet on a page's boundary
            # need not wait for each other.
            self._submit_if_full(_BATCH_BYTES if size >= LARGE else 2 * _BATCH_BYTES)
            checksum = Checksum() if crc is None else None
            if checksum:
                self._patches.append((checksum, header_at + layout.LOCAL_CRC_AT))
                patches_in_directory.append((checksum, len(directory) + layout.CENTRAL_CRC_AT))
            if isinstance(source, Pieces):
                for piece in source.pieces:
                    self._append(piece, piece.nbytes, checksum)
            elif is_on_disk(source):
                for piece in pieces_of(source):
                    self._append(piece, piece.nbytes, checksum)
                    self.release_sources()
            else:
                self._append(source, size, checksum)
            directory += _central_header(name, size, crc or 0, header_at - start)
            count += 1

        self._patches += ((each, self._position + at) for each, at in patches_in_directory)
        directory += _end_records(count, len(directory), self._position - start)
        self._append(bytes(directory), len(directory))
        return start, self._position - start

    def release_sources(self) -> None:
        """Return once every source so far is free to change."""
        if self._borrows:
            self._writes.drain()
            self._borrows = False

    def release_earlier_sources(self) -> None:
        """Return once the sources from before the last call of this are free to change."""
        self._writes.submit()
        while len(self._writes) > 1:
            self._writes.retire()

    def finish(self) -> None:
        """Return once every byte has been written."""
        self._writes.drain()
        self._file.write_many([(_CRC.pack(each.value), at) for each, at in self._patches]).wait()

    def _checksum_ahead(self, source: Any, size: int) -> int:
        checksum = Checksum()
        for piece in pieces_of(source):
            length = size if piece is source else piece.nbytes
            checksum.add(checksums_ahead(self._file, [piece], [length])[0], length)
        return checksum.value

    def _append(self, source: Memory, size: int, checksum: Checksum | None = None) -> None:
        is_copy = isinstance(source, bytes)
        self._writes.append(source, self._position, size, checksum, held=is_copy)
        self._position += size
        self._borrows |= not is_copy

    def _submit_if_full(self, most_bytes: int) -> None:
        """Batches let the device start early, and let go of sources that are temporary copies."""
        writes = self._writes
        if (
            writes.size >= most_bytes
            or writes.held >= _BATCH_COPIED_BYTES
            or len(writes.pairs) >= _BATCH_SEGMENTS
        ):
            writes.submit()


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
