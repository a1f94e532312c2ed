"""The insides of torch.distributed.checkpoint."""

from __future__ import annotations

import enum
from types import SimpleNamespace
from typing import Any

from .lookup import find

_FILESYSTEM = "torch.distributed.checkpoint.filesystem"
_StorageInfo = find(_FILESYSTEM, "_StorageInfo")
_VERSION = find(_FILESYSTEM, "CURRENT_DCP_VERSION")

SerializationFormat: Any = find(_FILESYSTEM, "SerializationFormat") or enum.Enum(
    "SerializationFormat", {"TORCH_SAVE": "torch_save"}
)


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


def set_version(metadata: Any) -> None:
    """Mark the metadata as this release's own writer would."""
    if _VERSION:
        metadata.version = _VERSION


def assume_collectives(writer: Any) -> None:
    """A release that can't save without collectives sets neither of these."""
    writer.rank, writer.use_collectives = None, True
