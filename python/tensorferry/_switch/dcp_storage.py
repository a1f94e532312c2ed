"""The route by which torch.distributed.checkpoint settles on its storage."""

from __future__ import annotations

from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from .._compat.dcp import is_customized, take_on_identity
from ..dcp import Reader, Writer
from .routes import Declined, local, path_of


def choose(original: Any, /, storage: Any, checkpoint_id: Any, reader: bool = False) -> Any:
    if storage:
        return _in_place_of(original(storage, checkpoint_id, reader))
    if not checkpoint_id:
        raise Declined("it has neither a storage nor a checkpoint_id")
    path = local(path_of(checkpoint_id))
    return original(Reader(path) if reader else Writer(path), checkpoint_id, reader)


def _in_place_of(storage: Any) -> Reader | Writer:
    """Ours, for one of torch's own that asks for nothing that ours does differently."""
    if type(storage) not in (FileSystemReader, FileSystemWriter):
        raise Declined(f"the storage is a {type(storage).__name__}")
    if is_customized(storage):
        raise Declined(f"the {type(storage).__name__} is not a plain one")
    ours: Reader | Writer
    if type(storage) is FileSystemReader:
        ours = Reader(storage.path)
    else:
        ours = Writer(storage.path, sync_files=storage.sync_files, overwrite=storage.overwrite)
    take_on_identity(ours, storage)
    return ours
