"""The storage writer."""

from __future__ import annotations

import errno
import io
import math
import os
import pickle
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._compat.dcp import SerializationFormat, assume_collectives, set_version, storage_info
from .._compat.serialization import rebuild_tensor
from .._disk.mapped import map_again
from .._disk.nested import Route, leaves, mapped
from .._disk.sharding import local_shard, sharded_like
from .._disk.tensor import DiskTensor, copy_on_disk
from .._formats.dcp import folder as dcp_folder
from .._formats.zip.writer import ZipWriter
from .._io.progress import expect, reporting
from .._native import crc32, open_replacement
from .._types import AnyPath, Progress
from ..torch._zip.saving import content_of, pickle_apart, records
from ._item_pickle import is_ordinary, row_major_pickle
from ._location import local_folder


class _PerThread(threading.local):
    """A save runs on one thread, and dcp.async_save may overlap several through one writer."""

    save: dcp_folder.Save | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """dcp.async_save may send a writer to another process."""
        return _PerThread, ()


class Writer(FileSystemWriter):
    """Saves a checkpoint that replaces the folder's old one atomically, with checksums.

    The arguments are FileSystemWriter's. The engine does the work of `single_file_per_rank`,
    `thread_count` and `per_thread_copy_ahead`, so they have no effect. `atomic` is as for
    `tensorferry.write`.
    """

    _progress: Progress = None
    _atomic: bool | None = None

    def __init__(
        self,
        path: AnyPath,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[object] | None = None,
        serialization_format: SerializationFormat = SerializationFormat.TORCH_SAVE,
        *,
        atomic: bool | None = None,
        progress: Progress = None,
    ) -> None:
        if serialization_format != SerializationFormat.TORCH_SAVE:
            raise ValueError(
                f"serialization_format must be SerializationFormat.TORCH_SAVE, not "
                f"{serialization_format!r}: torch's FileSystemWriter writes the others"
            )
        if _extensions:
            raise ValueError("_extensions are not supported: torch's FileSystemWriter takes them")
        if not (atomic is None or isinstance(atomic, bool)):
            raise TypeError(f"atomic must be None, True or False, not {type(atomic).__name__}")
        assume_collectives(self)
        super().__init__(
            local_folder(path),
            sync_files=sync_files,
            cache_staged_state_dict=cache_staged_state_dict,
            overwrite=overwrite,
        )
        self._thread = _PerThread()
        self._atomic = atomic
        self._progress = progress

    def __getstate__(self) -> dict[str, Any]:
        """Another process could not reach this one's bar."""
        return vars(self) | {"_progress": None}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        super().reset(local_folder(checkpoint_id) if checkpoint_id else None)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """dcp.async_save's snapshot. That of a DiskTensor or an optimizer's state is on disk."""
        found = dict(leaves(state_dict, whole=True))
        local = {at: local_shard(each) for at, each in found.items()}
        on_disk = {at: each for at, each in local.items() if isinstance(each, DiskTensor)}
        shards = map_again(local)
        shards.update(zip(on_disk, copy_on_disk([*on_disk.values()]), strict=True))
        copies = {at: sharded_like(found[at], shard) for at, shard in shards.items()}

        def snapshot(at: Route, leaf: Any) -> Any:
            # torch hands a CPU tensor on as it is in 2.6, and where its cache holds None.
            is_live = isinstance(leaf, Tensor) and leaf is found.get(at)
            return leaf.detach().clone() if is_live else copies.get(at, leaf)

        rest = mapped(state_dict, lambda at, leaf: None if at in copies else leaf, whole=True)
        staged: dict[str, Any] = mapped(super().stage(rest), snapshot, whole=True)
        return staged

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        folder = Path(self.path)
        dcp_folder.make_folder(folder, self.sync_files)
        present = dcp_folder.metadata_names(folder)
        if dcp_folder.METADATA in present and not self.use_collectives:
            reason = "use_collectives=False cannot replace a checkpoint saved with collectives"
            raise FileExistsError(errno.EEXIST, reason, str(folder))
        own = dcp_folder.metadata_name(self._lone_rank())
        if not self.overwrite and (present if self.use_collectives else own in present):
            raise RuntimeError(f"{folder} already holds a checkpoint, and overwrite is False")
        dcp_folder.remove_own_leftovers(folder, self._lone_rank())
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # Planners cache plans, so they can't carry the names of files, which differ every time.
        if self._thread.save:
            self._thread.save.end()
        self._thread.save = self._begin()
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        name = dcp_folder.new_data_name(Path(self.path), self.rank or 0)
        with reporting(self._progress):
            expect(lambda: _tensor_bytes(plan))
            results = self._write_file(name, plan, planner) if plan.items else []
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        set_version(metadata)
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}
        metadata.storage_meta = self.storage_meta()
        save, self._thread.save = self._thread.save or self._begin(), None
        save.publish(pickle.dumps(metadata), self.sync_files)

    def _write_file(self, name: str, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        results = []
        may_reuse_memory = not _resolves_as_default(planner)
        with open_replacement(
            Path(self.path, name), durable=self.sync_files, atomic=self._atomic
        ) as file:
            writer = ZipWriter(file)
            for item in plan.items:
                place = _add(writer, name, planner.resolve_data(item))
                results.append(WriteResult(item.index, place.length, place))
                if may_reuse_memory:
                    writer.release_sources()
            writer.finish()
        return results

    def _begin(self) -> dcp_folder.Save:
        return dcp_folder.Save(Path(self.path), self._lone_rank(), self._atomic)

    def _lone_rank(self) -> int | None:
        return None if self.use_collectives else self.rank


def _tensor_bytes(plan: SavePlan) -> int:
    tensors = (item.tensor_data for item in plan.items if item.tensor_data)
    return sum(math.prod(each.chunk.sizes) * each.properties.dtype.itemsize for each in tensors)


def _resolves_as_default(planner: SavePlanner) -> bool:
    """Whether it hands out the state's own tensors, and never one scratch tensor twice."""
    return all(
        getattr(getattr(planner, name, None), "__func__", None) is getattr(DefaultSavePlanner, name)
        for name in ("resolve_data", "lookup_object", "transform_object")
    )


def _add(writer: ZipWriter, file_name: str, data: Tensor | io.BytesIO) -> Any:
    if isinstance(data, io.BytesIO):
        value = data.getvalue()
        place = storage_info(file_name, *writer.add_bytes(value))
        setattr(place, dcp_folder.CRC_ATTRIBUTE, crc32(value))
        return place

    tensor = data.detach()
    if (is_ordinary(tensor) or isinstance(tensor, DiskTensor)) and rebuild_tensor:
        pickled, contents = row_major_pickle(tensor.dtype, tensor.shape), [content_of(tensor)]
    else:
        # A view would take all of its storage along.
        pickled, storages = pickle_apart(tensor.to("cpu", copy=is_ordinary(tensor)), pickle, 2)
        contents = [content_of(storage) for storage in storages]
    return storage_info(file_name, *writer.add_archive(records(pickled, contents)))
