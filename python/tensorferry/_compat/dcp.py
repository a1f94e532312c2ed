"""The insides of torch.distributed.checkpoint."""

from __future__ import annotations

import enum
import inspect
import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorProperties

from .lookup import find

_FILESYSTEM = "torch.distributed.checkpoint.filesystem"
_StorageInfo = find(_FILESYSTEM, "_StorageInfo")
_KNOWS_STRIDES = hasattr(TensorProperties, "strides")
_VERSION = find(_FILESYSTEM, "CURRENT_DCP_VERSION")

# Releases that fall back to a rank's own metadata say, until 2.16, only that there "is None".
HIDES_METADATA_ERRORS = (
    "kwargs" in inspect.signature(FileSystemReader.read_metadata).parameters
    and torch.__version__ < "2.16"
)

SerializationFormat: Any = find(_FILESYSTEM, "SerializationFormat") or enum.Enum(
    "SerializationFormat", {"TORCH_SAVE": "torch_save"}
)


class _LaterProperties(TensorProperties):
    """Later releases pickle the strides too, and earlier ones then fail to unpack the state."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        properties: Any = self
        properties.__class__ = TensorProperties
        properties.__setstate__(state[:5])


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_FILESYSTEM, "_StorageInfo"):
            return _StorageInfo or SimpleNamespace
        found = super().find_class(module, name)
        return _LaterProperties if found is TensorProperties and not _KNOWS_STRIDES else found


def unpickle_metadata(pickled: bytes | memoryview) -> Any:
    """Also that of a later release."""
    return _MetadataUnpickler(io.BytesIO(pickled)).load()


def storage_info(relative_path: str, offset: int, length: int) -> Any:
    """An item's place, for the metadata. torch's reader looks only at its attributes."""
    if _StorageInfo:
        return _StorageInfo(relative_path, offset, length)
    return SimpleNamespace(
        relative_path=relative_path, offset=offset, length=length, transform_descriptors=None
    )


def is_transformed(place: object) -> bool:
    """Whether the item is compressed, or otherwise not as torch.save wrote it."""
    return bool(getattr(place, "transform_descriptors", None))


def resolves_in_batches(planner: object) -> bool:
    """Whether several tensors may be resolved before the first is committed."""
    declared = getattr(planner, "supports_batched_resolve", None)
    if declared is not None:
        return bool(declared)
    return all(
        getattr(getattr(planner, name), "__func__", None) is getattr(DefaultLoadPlanner, name)
        for name in ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")
        if hasattr(planner, name)
    )


def is_customized(storage: Any) -> bool:
    """Whether one of torch's storages has other files, formats or methods than by default."""
    members, usual = vars(storage), SerializationFormat.TORCH_SAVE
    return bool(
        type(members.get("fs")) is not FileSystem
        or any(hasattr(type(storage), name) for name in members if callable(members[name]))
        or not members.get("single_file_per_rank", True)
        or members.get("serialization_format", usual) != usual
        or getattr(members.get("transforms"), "extensions", None)
    )


def take_on_identity(storage: Any, other: Any) -> None:
    """The ids that a program may look for in the metadata, and a reader's extensions."""
    shared = vars(other).keys() & {"save_id", "load_id", "transforms"}
    vars(storage).update({name: vars(other)[name] for name in shared})


def set_version(metadata: Any) -> None:
    """Mark the metadata as this release's own writer would."""
    if _VERSION:
        metadata.version = _VERSION


def assume_collectives(writer: Any) -> None:
    """A release that can't save without collectives sets neither of these."""
    writer.rank, writer.use_collectives = None, True
