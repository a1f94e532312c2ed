"""Finding the records of a zip archive that fills a file, or a range of one."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._errors import ChecksumError, FormatError
from ..._io.batch import read_bytes
from ..._native import File, crc32
from . import layout
from .layout import MOST_16, MOST_32

MOST_RECORDS = 10_000_000
_DIRECTORY_STEP = 1 << 20  # Over four times the longest entry.
_END_SIZE = layout.END64.size + layout.LOCATOR.size + layout.END.size


class Extent:
    """A range of a file. Reads are served from `held`, its (file offset, bytes), if they can be."""

    def __init__(
        self,
        file: File,
        label: str,
        start: int,
        size: int,
        held: Sequence[tuple[int, memoryview]] = (),
    ) -> None:
        self.file = file
        self.label = label
        self.start = start
        self.end = start + size
        self._held = held

    def holds(self, offset: int, size: int) -> memoryview | None:
        for start, data in self._held:
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        return None

    def read(self, offset: int, size: int) -> memoryview:
        if not self.start <= offset <= self.end - size:
            raise self.damaged("it refers to bytes beyond its end")
        held = self.holds(offset, size)
        return memoryview(read_bytes(self.file, offset, size)) if held is None else held

    def damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self.label}: damaged zip archive: {reason}")


class Record(NamedTuple):
    """Offsets count from the start of the file."""

    name: str  # Without the folder that all of an archive's records are in.
    full_name: bytes
    method: int
    crc: int  # Zero if the writer skipped it.
    stored_size: int
    size: int
    header_offset: int
    limit: int  # Where the next header, or the directory, starts.
    has_descriptor: bool

    @property
    def header_size(self) -> int:
        """How much of the local header `Archive.data_offset` needs."""
        return layout.LOCAL.size + len(self.full_name)

    @property
    def likely_offset(self) -> int:
        """Where torch and we put the data, so that it can be read along with its header."""
        descriptor = 0
        if self.has_descriptor:
            descriptor = 24 if max(self.header_offset, self.size) >= MOST_32 else 16
        return max(self.header_offset, self.limit - descriptor - self.stored_size)

    def matches(self, crc: int) -> bool:
        return self.crc in (0, crc)


class Archive:
    """An archive's directory. Its records lie within the extent, and none overlaps another."""

    def __init__(self, extent: Extent, *, check: bool = True) -> None:
        """Without `check`, it is as if the writer had skipped every checksum."""
        self.extent = extent
        offset, size, count = _find_directory(extent)
        entries = sorted(_entries(extent, offset, size, count))
        limits = [*(entry[0] for entry in entries[1:]), offset]
        self.records: dict[str, Record] = {}  # In the file's order.
        for entry, limit in zip(entries, limits, strict=False):
            header_offset, full_name, flags, method, crc, stored_size, size = entry
            name = full_name.decode(errors="replace").split("/", 1)[-1]
            if header_offset + layout.LOCAL.size + len(full_name) + stored_size > limit:
                raise extent.damaged(f"record {name!r} claims more bytes than it has room for")
            if flags & layout.ENCRYPTED_FLAG or method not in (layout.STORED, layout.DEFLATED):
                raise extent.damaged(
                    f"record {name!r} is encrypted, or neither stored nor deflated"
                )
            if method == layout.STORED and size != stored_size:
                raise extent.damaged(f"record {name!r} has two different sizes")
            if name in self.records:
                raise extent.damaged(f"two records are named {name!r}")
            has_descriptor = bool(flags & layout.DESCRIPTOR_FLAG)
            self.records[name] = Record(
                name,
                full_name,
                method,
                crc if check else 0,
                stored_size,
                size,
                header_offset,
                limit,
                has_descriptor,
            )

    @property
    def is_compressed(self) -> bool:
        return any(record.method != layout.STORED for record in self.records.values())

    def record(self, name: str) -> Record:
        try:
            return self.records[name]
        except KeyError:
            reason = f"it has no record {name!r}, so it is damaged or not a torch checkpoint"
            raise FormatError(f"{self.extent.label}: {reason}") from None

    def data_offset(self, record: Record, header: bytearray | memoryview | None = None) -> int:
        """Check a record's local header, reading it if it is not given, and find the data."""
        if header is None:
            header = self.extent.read(record.header_offset, record.header_size)
        magic, _, _, method, *_, name_size, extra_size = layout.LOCAL.unpack_from(header)
        offset: int = record.header_offset + record.header_size + extra_size
        if (
            (magic, method, name_size) != (layout.LOCAL_MAGIC, record.method, len(record.full_name))
            or bytes(header[layout.LOCAL.size :]) != record.full_name
            or offset + record.stored_size > record.limit
        ):
            raise self.extent.damaged(f"the header of {record.name!r} contradicts the directory")
        return offset

    def read(self, name: str) -> memoryview:
        """The checked bytes of a stored record."""
        record = self.record(name)
        data = self.extent.read(self.data_offset(record), record.stored_size)
        if not record.matches(crc32(data)):
            raise self.mismatch(record)
        return data

    def mismatch(self, record: Record, tensors: Sequence[str] = ()) -> ChecksumError:
        what = f"record {record.name!r}"
        if tensors:
            what = f"tensor {', '.join(map(repr, tensors))} ({what})"
        return ChecksumError(f"{self.extent.label}: {what} does not match its checksum")


def _find_directory(extent: Extent) -> tuple[int, int, int]:
    """The directory's file offset, its size and its number of entries."""
    for most in (_END_SIZE, _END_SIZE + MOST_16):  # The second allows for a comment.
        tail_offset = max(extent.start, extent.end - most)
        tail = bytes(extent.read(tail_offset, extent.end - tail_offset))
        found = tail.rfind(layout.END_MAGIC, 0, max(0, len(tail) - layout.END.size + 4))
        if found >= 0:
            break
    else:
        raise extent.damaged("its directory is missing, so it has probably been cut short")

    *_, count, size, offset, _ = layout.END.unpack_from(tail, found)
    limit = tail_offset + found
    if limit - extent.start >= layout.LOCATOR.size:
        locator = extent.read(limit - layout.LOCATOR.size, layout.LOCATOR.size)
        magic, _, end64_offset, _ = layout.LOCATOR.unpack(locator)
        if magic == layout.LOCATOR_MAGIC:
            limit = extent.start + end64_offset
            magic, *_, count, size, offset = layout.END64.unpack(
                extent.read(limit, layout.END64.size)
            )
            if magic != layout.END64_MAGIC:
                raise extent.damaged("its zip64 end record is missing")
    if extent.start + offset + size > limit or count * layout.CENTRAL.size > size:
        raise extent.damaged("its directory claims more than the file holds")
    if count > MOST_RECORDS:
        raise FormatError(f"{extent.label}: {count:,} records; the limit is {MOST_RECORDS:,}")
    return extent.start + offset, size, count


def _entries(
    extent: Extent, offset: int, directory_size: int, count: int
) -> Iterator[tuple[int, bytes, int, int, int, int, int]]:
    """Read a step at a time, so that a false size is found out before it costs memory."""
    end = offset + directory_size
    data, at = b"", 0
    for _ in range(count):
        if len(data) - at < _DIRECTORY_STEP // 4 and offset < end:
            step = min(_DIRECTORY_STEP, end - offset)
            data, at = data[at:] + extent.read(offset, step), 0
            offset += step
        name_at = at + layout.CENTRAL.size
        if name_at > len(data) or not data.startswith(layout.CENTRAL_MAGIC, at):
            raise extent.damaged("its directory has a broken entry")
        fields = layout.CENTRAL.unpack_from(data, at)
        flags, method, _, _, crc, stored_size, size, name_size, extra_size, comment = fields[3:13]
        header_offset, extra_at = fields[16], name_at + name_size
        at = extra_at + extra_size + comment
        if MOST_32 in (size, stored_size, header_offset):
            try:
                size, stored_size, header_offset = _widen(
                    data[extra_at : extra_at + extra_size], (size, stored_size, header_offset)
                )
            except struct.error:
                raise extent.damaged("its directory has a broken zip64 field") from None
        name = data[name_at:extra_at]
        yield extent.start + header_offset, name, flags, method, crc, stored_size, size
    if at != len(data) or offset != end:
        raise extent.damaged("its directory is not of the size that it claims")


def _widen(extra: bytes, values: tuple[int, ...]) -> list[int]:
    """Replace each value that overflowed with the next in the zip64 field."""
    at = 0
    while (field := layout.EXTRA.unpack_from(extra, at))[0] != layout.ZIP64_TAG:
        at += layout.EXTRA.size + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(MOST_32)}Q", extra, at + layout.EXTRA.size))
    return [next(wide) if value == MOST_32 else value for value in values]
