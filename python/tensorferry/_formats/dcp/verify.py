"""Checking a torch.distributed.checkpoint folder, without running anything from its pickles."""

from __future__ import annotations

import itertools
from pathlib import Path

from ..._errors import ChecksumError
from ..._io.scan import checksum_ranges
from ..._native import File, crc32
from ..report import Report
from ..zip.layout import LOCAL_MAGIC
from ..zip.reader import Archive
from ..zip.verify import check_records, check_storages, has_checksum
from . import folder as dcp_folder
from .items import extents
from .metadata import Entry, read_listing

_ITEMS_AT_ONCE = 64


def verify_dcp(folder: str) -> Report:
    metadata_paths, _, by_file = read_listing(folder)
    checksummed = 0
    for path, entries in by_file.items():
        with File(path) as file:
            checksummed += _check_file(file, path, entries)
    files = [*metadata_paths, *by_file]
    nbytes = sum(path.stat().st_size for path in files)
    return Report("DCP", len(files), sum(map(len, by_file.values())), nbytes, checksummed)


def _check_file(file: File, path: Path, entries: list[Entry]) -> int:
    """Gives how many items had a checksum."""
    pending = zip(entries, extents(file, path, [entry.item for entry in entries]), strict=True)
    checksummed = 0
    while group := list(itertools.islice(pending, _ITEMS_AT_ONCE)):
        archives = []
        for entry, extent in group:
            size, fields = extent.end - extent.start, entry.fields
            if (crc := fields.get(dcp_folder.CRC_ATTRIBUTE)) is not None:
                held = extent.holds(extent.start, size)
                if crc != (
                    crc32(held) if held else checksum_ranges(file, [(extent.start, size)])[0]
                ):
                    raise ChecksumError(f"{extent.label} does not match its checksum")
                checksummed += 1
            elif not fields.get("transform_descriptors") and (
                entry.is_tensor or bytes(extent.read(extent.start, min(size, 4))) == LOCAL_MAGIC
            ):
                archives.append(Archive(extent))
        check_records(*archives)
        for archive in archives:
            if "data.pkl" in archive.records:  # A planner may store any zip.
                check_storages(archive)
        checksummed += sum(all(map(has_checksum, each.records.values())) for each in archives)
    return checksummed
