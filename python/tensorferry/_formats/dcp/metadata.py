"""A DCP folder's metadata, read without running anything from its pickles."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ..._errors import FormatError
from ..zip.outline import Inert, outline
from . import folder as dcp_folder
from .items import Item


class Entry(NamedTuple):
    item: Item
    kind: Any  # The outline of what the whole is.
    corner: Any  # Likewise of where a chunk lies in it.
    fields: dict[str, Any]  # Of its storage record.

    @property
    def is_tensor(self) -> bool:
        return str(getattr(self.kind, "maker", "")).endswith("TensorStorageMetadata")


class Listing(NamedTuple):
    metadata_paths: list[Path]
    kinds: dict[Any, Any]  # By name, in the order saved.
    by_file: dict[Path, list[Entry]]  # The files exist. Each one's entries are in its order.


def read_listing(folder: str) -> Listing:
    root = Path(folder)
    names = dcp_folder.metadata_names(root)
    if not names:
        raise FormatError(f"{folder}: not a whole DCP checkpoint: it has no .metadata")
    if dcp_folder.METADATA in names:
        names = [dcp_folder.METADATA]
    listing = Listing([root / name for name in names], {}, {})
    for path in listing.metadata_paths:
        _add_entries(listing, path)
    for path, entries in listing.by_file.items():
        if not path.exists():
            raise FormatError(f"{folder}: its metadata names {path.name}, which is missing")
        entries.sort(key=lambda each: each.item.offset if isinstance(each.item.offset, int) else 0)
    return listing


def _add_entries(listing: Listing, path: Path) -> None:
    match outline(dcp_folder.read_metadata(path), str(path)):
        case Inert(state={"state_dict_metadata": dict(kinds), "storage_data": dict(places)}):
            listing.kinds.update(kinds)
        case _:
            raise FormatError(f"{path}: not the metadata of a DCP checkpoint")
    for index, place in places.items():
        match index, place:
            case Inert(state={"fqn": str(name), **rest}), Inert(state=dict(fields)):
                item = Item(name, fields.get("offset"), fields.get("length"))
                data_path = dcp_folder.data_path(path.parent, fields.get("relative_path"))
                entry = Entry(item, kinds.get(name), rest.get("offset"), fields)
                listing.by_file.setdefault(data_path, []).append(entry)
            case _:
                raise FormatError(f"{path}: it has a storage record of an unknown form")
