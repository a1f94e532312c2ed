"""The storage reader."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from .._compat.dcp import (
    HIDES_METADATA_ERRORS,
    is_transformed,
    resolves_in_batches,
    unpickle_metadata,
)
from .._compat.serialization import CAN_UNPICKLE, stock_load
from .._disk import masters
from .._errors import FormatError, LoadErrors
from .._formats.dcp import folder as dcp_folder
from .._formats.dcp.items import Item, extents, read_bytes_item
from .._formats.zip.reader import Archive, Extent
from .._formats.zip.verify import check_records
from .._io.progress import expect, reporting
from .._native import File, open_shared
from .._types import AnyPath, Progress
from ..torch._zip.loading import is_plain, load_archive
from ._fill import Filler
from ._item_pickle import is_ordinary, view_in
from ._location import local_folder
from ._masters import WithOptionalMasters

_LONGEST_PLAIN_PICKLE = 4096


class Reader(FileSystemReader):
    """Loads what Writer or FileSystemWriter saved, checking every chunk that is read whole."""

    _progress: Progress = None
    _check = True
    _saved: Mapping[str, object] = MappingProxyType({})

    def __init__(self, path: AnyPath, *, check: bool = True, progress: Progress = None) -> None:
        super().__init__(local_folder(path))
        self._check, self._progress = check, progress

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        super().reset(local_folder(checkpoint_id) if checkpoint_id else None)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path, dcp_folder.metadata_name(kwargs.get("rank")))
        try:
            return self._read_metadata_at(path)
        except Exception as error:
            # A missing file is how torch finds out that each rank has its own.
            is_expected = isinstance(error, FileNotFoundError) and "rank" not in kwargs
            if HIDES_METADATA_ERRORS and not is_expected:
                logging.getLogger("tensorferry").warning("%s", error)
            raise

    def _read_metadata_at(self, path: Path) -> Metadata:
        pickled = dcp_folder.read_metadata(path)
        try:
            metadata = unpickle_metadata(pickled)
        except (pickle.UnpicklingError, EOFError) as error:
            raise FormatError(f"{path}: damaged pickle: {error}") from None
        if not isinstance(metadata, Metadata):
            raise FormatError(f"{path}: not the metadata of a DCP checkpoint")
        metadata.storage_meta = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        self._saved = metadata.state_dict_metadata
        return metadata

    def set_up_storage_reader(self, metadata: Metadata, *args: Any, **kwargs: Any) -> None:
        """The planner has this same metadata, and has yet to look for missing keys."""
        super().set_up_storage_reader(metadata, *args, **kwargs)
        if masters.optimizers:
            self._saved = WithOptionalMasters(metadata.state_dict_metadata)
            metadata.state_dict_metadata = self._saved

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if isinstance(saved := self._saved, WithOptionalMasters):
            items = [item for item in plan.items if not saved.is_left_out(item.storage_index.fqn)]
            plan = dataclasses.replace(plan, items=items)
        return super().prepare_local_plan(plan)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[ReadItem]] = {}
        transformed = []
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            if is_transformed(place):
                dcp_folder.data_path(Path(self.path), place.relative_path)
                transformed.append(item)
            else:
                by_file.setdefault(place.relative_path, []).append(item)
        with LoadErrors(), reporting(self._progress):
            expect(lambda: sum(self.storage_data[item.storage_index].length for item in plan.items))
            for name, items in by_file.items():
                self._read_file(dcp_folder.data_path(Path(self.path), name), items, planner)
            return super().read_data(LoadPlan(transformed), planner)

    def _read_file(self, path: Path, items: list[ReadItem], planner: LoadPlanner) -> None:
        items.sort(key=lambda item: self.storage_data[item.storage_index].offset)
        places = [self.storage_data[item.storage_index] for item in items]
        wanted = [
            Item(item.storage_index.fqn, place.offset, place.length)
            for item, place in zip(items, places, strict=True)
        ]
        # Other planners may hand out the same scratch tensor every time.
        one_at_a_time = not resolves_in_batches(planner)
        with (
            open_shared(path) if self._is_replicated(items) else File(path) as file,
            Filler(file) as filler,
            contextlib.closing(extents(file, path, wanted)) as opened,
        ):
            for item, place, extent in zip(items, places, opened, strict=True):
                if item.type is LoadItemType.BYTE_IO:
                    if self._check:
                        crc = getattr(place, dcp_folder.CRC_ATTRIBUTE, None)
                        data = read_bytes_item(extent, crc)
                    else:
                        data = extent.read(extent.start, extent.end - extent.start)
                    planner.load_bytes(item, io.BytesIO(data))
                else:
                    _load_tensor(filler, Archive(extent, check=self._check), item, planner)
                    if one_at_a_time:
                        filler.drain()
            filler.drain()

    def _is_replicated(self, items: list[ReadItem]) -> bool:
        """Whether most of the values are in whole tensors, which other ranks will read too."""
        balance = 0
        for item in items:
            is_whole = getattr(self._saved.get(item.storage_index.fqn), "size", 0) == item.lengths
            balance += item.lengths.numel() * (1 if is_whole else -1)
        return balance > 0


def _load_tensor(filler: Filler, archive: Archive, item: ReadItem, planner: LoadPlanner) -> None:
    extent = archive.extent
    target = planner.resolve_tensor(item).detach()
    if target.shape != item.lengths:
        raise ValueError(f"{extent.label}: cannot load {item.lengths} into {target.shape}")

    plain, stored = is_plain(archive), None
    if plain and is_ordinary(target) and archive.record("data.pkl").size <= _LONGEST_PLAIN_PICKLE:
        stored = view_in(bytes(archive.read("data.pkl")))
    if stored:
        _check_shape(extent, item, stored.shape)
        filler.fill(target, archive, stored, item.storage_offsets)
    else:
        whole = _load_whole(archive, plain)
        _check_shape(extent, item, whole.shape)
        for axis, (start, length) in enumerate(
            zip(item.storage_offsets, item.lengths, strict=False)
        ):
            if length != whole.shape[axis]:
                whole = whole.narrow(axis, start, length)
        filler.drain()
        target.copy_(whole)
    filler.then(lambda: planner.commit_tensor(item, target))


def _load_whole(archive: Archive, plain: bool) -> Tensor:
    extent = archive.extent
    if plain and CAN_UNPICKLE:
        loaded = load_archive(archive, "cpu", None, {})
    else:
        check_records(archive)
        stream = io.BytesIO(extent.read(extent.start, extent.end - extent.start))
        loaded = stock_load(stream, "cpu", weights_only=True)
    if not isinstance(loaded, Tensor):
        raise FormatError(f"{extent.label}: it is a {type(loaded).__name__}, not a tensor")
    return loaded


def _check_shape(extent: Extent, item: ReadItem, shape: tuple[int, ...]) -> None:
    wanted = zip(item.storage_offsets, item.lengths, shape, strict=False)
    if len(shape) != len(item.lengths) or any(start + n > size for start, n, size in wanted):
        raise FormatError(f"{extent.label}: its shape {tuple(shape)} contradicts the metadata")
