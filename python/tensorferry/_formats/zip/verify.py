"""Checking a torch zip's structure and checksums, in bounded memory."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from ..._errors import ChecksumError
from ..._io.scan import checksum_ranges
from ..._io.whole_file import wait_or_cancel
from ..._native import File, crc32
from ..report import Report
from . import layout as zip_layout
from . import outline as zip_outline
from .reader import Archive, Extent, Record

_RECORDS_AT_ONCE = 4096
_INFLATE_STEP = 1 << 20
_LARGEST_OUTLINED = 64 << 20
# Real pickles pack far less tightly. Outlining one that does could take minutes for a tiny file.
_MOST_INFLATION = 32


def verify_zip(path: str) -> Report:
    with File(path) as file:
        archive = Archive(Extent(file, path, 0, file.size))
        archive.record("data.pkl")
        check_records(archive)
        check_storages(archive)
        data = [each for each in archive.records.values() if each.name.startswith("data/")]
        checksummed = sum(has_checksum(record) for record in data)
        return Report("torch", 1, len(data), file.size, checksummed)


def has_checksum(record: Record) -> bool:
    return record.crc != 0 or record.size == 0


def check_records(*archives: Archive) -> None:
    """Check every header and CRC of some archives that share a file."""
    every = [(archive, record) for archive in archives for record in archive.records.values()]
    for start in range(0, len(every), _RECORDS_AT_ONCE):
        _check(every[start : start + _RECORDS_AT_ONCE])


def check_storages(archive: Archive) -> None:
    """Check that each storage in the pickle has its record. `check_records` comes first."""
    pickled = archive.record("data.pkl")
    is_torchscript = "constants.pkl" in archive.records
    most = min(_LARGEST_OUTLINED, _MOST_INFLATION * pickled.stored_size)
    if is_torchscript or max(pickled.size, pickled.stored_size) > most:
        return
    data = archive.extent.read(archive.data_offset(pickled), pickled.stored_size)
    if pickled.method != zip_layout.STORED:
        data = memoryview(zlib.decompress(data, -zlib.MAX_WBITS))
    for key in dict.fromkeys(zip_outline.storage_keys(data)):
        archive.record(f"data/{key}")


def _check(group: Sequence[tuple[Archive, Record]]) -> None:
    file = group[0][0].extent.file
    headers: list[bytearray | memoryview] = []
    unread = []
    for archive, record in group:
        held = archive.extent.holds(record.header_offset, record.header_size)
        headers.append(held or bytearray(record.header_size))
        if not held:
            unread.append((headers[-1], record.header_offset))
    wait_or_cancel(file.read_many(unread))

    stored, ranges = [], []
    for (archive, record), header in zip(group, headers, strict=True):
        offset = archive.data_offset(record, header)
        if record.method != zip_layout.STORED:
            if not _inflates_right(archive.extent, record, offset):
                raise _mismatch(archive, record)
        elif (data := archive.extent.holds(offset, record.size)) is None:
            stored.append((archive, record))
            ranges.append((offset, record.size))
        elif not record.matches(crc32(data)):
            raise _mismatch(archive, record)
    for (archive, record), crc in zip(stored, checksum_ranges(file, ranges), strict=True):
        if not record.matches(crc):
            raise _mismatch(archive, record)


def _inflates_right(extent: Extent, record: Record, offset: int) -> bool:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    end = offset + record.stored_size
    crc = size = 0
    while not inflater.eof and size <= record.size:
        packed: bytes | memoryview = inflater.unconsumed_tail
        if not packed:
            packed = extent.read(offset, min(_INFLATE_STEP, end - offset))
            offset += len(packed)
        try:
            data = inflater.decompress(packed, _INFLATE_STEP)
        except zlib.error:
            return False
        if not data and not packed:
            return False
        crc, size = crc32(data, crc), size + len(data)
    return size == record.size and record.matches(crc)


def _mismatch(archive: Archive, record: Record) -> ChecksumError:
    pickled = archive.records.get("data.pkl")
    if (
        record.name.startswith("data/")
        and pickled
        and pickled.method == zip_layout.STORED
        and pickled.size <= _LARGEST_OUTLINED
    ):
        key = record.name.removeprefix("data/")
        return archive.mismatch(record, zip_outline.tensor_names(archive.read("data.pkl"), key))
    return archive.mismatch(record)
