"""Loading a large optimizer state without holding it in memory.

Its storages are mapped from a copy. The checkpoint itself could be rewritten while they live.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..._disk.mapped import LARGEST_IN_MEMORY, MappedCopy, ReadOnlyBacking
from ..._disk.storage import DiskStorage
from ..._disk.store import folders_in_use
from ..._disk.view import View
from ..._formats.zip.reader import Archive
from .._tensors import CPU

_is_wanted = ContextVar("is_wanted", default=False)


@contextmanager
def mapping_optimizer_state() -> Iterator[None]:
    """For the loads that a framework makes. A program that calls `load` itself gets memory."""
    token = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def map_optimizer_state(
    archive: Archive, pickled: bytes, map_location: Any
) -> dict[str, tuple[Tensor, int]]:
    """Each storage's bytes and their CRC, by record. Nothing, if they belong in memory."""
    # Not whether such an optimizer exists: Lightning loads a checkpoint before it makes one.
    if not (_is_wanted.get() and "tensorferry.optim" in sys.modules and b"param_groups" in pickled):
        return {}
    if isinstance(map_location, str | torch.device) and not str(map_location).startswith("cpu"):
        return {}
    records = [r for r in archive.records.values() if r.name.startswith("data/") and r.size]
    if sum(record.size for record in records) <= LARGEST_IN_MEMORY:
        return {}

    path, backing = archive.extent.label, ReadOnlyBacking(archive.extent.file, counted=True)
    storages = [DiskStorage(backing, archive.data_offset(each), each.size) for each in records]
    views = [View.over(each, torch.uint8, (each.nbytes,), CPU) for each in storages]
    try:
        copy = MappedCopy(views, _folders_for_a_copy(path))
        tensors = copy.fill()
    except OSError as error:  # If it is the checkpoint's, the load meets it again.
        message = f"{path} is loaded into memory, because no copy could be made on disk: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}
    return {
        record.name: (tensor, checksum.value)
        for record, tensor, checksum in zip(records, tensors, copy.checksums, strict=True)
    }


def _folders_for_a_copy(path: str) -> list[str]:
    """The best first."""
    temporary = os.environ.get("TMPDIR") or "/var/tmp"
    beside = os.path.dirname(os.path.realpath(path))
    try:
        # Only a local drive has files with no name. A bucket would upload the copy, and keep it.
        os.close(os.open(beside, os.O_TMPFILE | os.O_RDWR, 0o600))
    except OSError:
        return [*folders_in_use(), temporary]
    return [*folders_in_use(), beside, temporary]
