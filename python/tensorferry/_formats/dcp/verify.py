"""Checking a torch.distributed.checkpoint folder, without running anything from its pickles."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from ..._errors import ChecksumError, FormatError
from ..._io.scan import checksum_ranges
from ..._native import File, crc32
from ..report import Report
from ..zip.layout import LOCAL_MAGIC
from ..zip.outline import Inert, outline
from ..zip.reader import Archive
from ..zip.verify import check_records, check_storages, has_checksum
from . import folder as dcp_folder
from .items import Item, extents

_ITEMS_AT_ONCE = 64

# An item's place, whether it must be a tensor's archive, and the rest of its storage record.
_Entry = tuple[Item, bool, dict[str, Any]]


def verify_dcp(folder: str) -> Report:
    root = Path(folder)
    names = dcp_folder.metadata_names(root)
    if not names:
        raise FormatError(f"{folder}: not a whole DCP checkpoint: it has no .metadata")
    if dcp_folder.METADATA in names:
        names = [dcp_folder.METADATA]
    by_file: dict[Path, list[_Entry]] = {}
    for name in names:
        for entry in _entries(root / name):
            path = dcp_folder.data_path(root, entry[2].get("relative_path"))
            by_file.setdefault(path, []).append(entry)

    checksummed = 0
    for path, entries in by_file.items():
        if not path.exists():
            raise FormatError(f"{folder}: its metadata names {path.name}, which is missing")
        with File(path) as file:
            checksummed += _check_file(file, path, entries)
    files = [*(root / name for name in names), *by_file]
    nbytes = sum(path.stat().st_size for path in files)
    return Report("DCP", len(files), sum(map(len, by_file.values())), nbytes, checksummed)


def _entries(path: Path) -> list[_Entry]:
    metadata = outline(dcp_folder.read_metadata(path), str(path))
    match metadata:
        case Inert(state={"state_dict_metadata": dict(kinds), "storage_data": dict(places)}):
            pass
        case _:
            raise FormatError(f"{path}: not the metadata of a DCP checkpoint")
    entries = []
    for index, place in places.items():
        match index, place:
            case Inert(state={"fqn": str(name)}), Inert(state=dict(fields)):
                is_tensor = getattr(kinds.get(name), "maker", "").endswith("TensorStorageMetadata")
                item = Item(name, fields.get("offset"), fields.get("length"))
                entries.append((item, is_tensor, fields))
            case _:
                raise FormatError(f"{path}: it has a storage record of an unknown form")
    return entries


def _check_file(file: File, path: Path, entries: list[_Entry]) -> int:
    """Gives how many items had a checksum."""
    entries.sort(key=lambda entry: entry[0].offset if isinstance(entry[0].offset, int) else 0)
    pending = zip(entries, extents(file, path, [entry[0] for entry in entries]), strict=True)
    checksummed = 0
    while group := list(itertools.islice(pending, _ITEMS_AT_ONCE)):
        archives = []
        for (_, is_tensor, fields), extent in group:
            size = extent.end - extent.start
            if (crc := fields.get(dcp_folder.CRC_ATTRIBUTE)) is not None:
                held = extent.holds(extent.start, size)
                if crc != (
                    crc32(held) if held else checksum_ranges(file, [(extent.start, size)])[0]
                ):
                    raise ChecksumError(f"{extent.label} does not match its checksum")
                checksummed += 1
            elif not fields.get("transform_descriptors") and (
                is_tensor or bytes(extent.read(extent.start, min(size, 4))) == LOCAL_MAGIC
            ):
                archives.append(Archive(extent))
        check_records(*archives)
        for archive in archives:
            if "data.pkl" in archive.records:  # A planner may store any zip.
                check_storages(archive)
        checksummed += sum(all(map(has_checksum, each.records.values())) for each in archives)
    return checksummed
