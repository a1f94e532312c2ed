"""Writing a safetensors file, or a folder of shards, with the C library's writer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from ..._io.progress import counter, expect
from ..._native import CheckpointWriter, parse_size
from ..._not_atomic import users_level
from ..._types import AnyPath, Memory
from ..kinds import shown
from .dtypes import BITS
from .header import Spec

# Given some tensors' numbers, it gives their bytes in that order, as batches of pieces. No piece
# spans two tensors, and a batch has been written when the next is asked for. It is called for
# each shard, and twice where the checksums have to be written before the data.
Produce = Callable[[list[int]], Iterable[Iterable[Memory]]]


def write_tensors(
    path: AnyPath,
    specs: Sequence[Spec],
    produce: Produce,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
    atomic: bool | None = None,
    follow: bool = False,
) -> None:
    """Save tensors whose specs are all known. A tensor's number is its index in `specs`."""
    limit = _limit(path, max_shard_size)
    writer = CheckpointWriter(path, _pairs(metadata), limit, atomic, follow, False)
    for spec in specs:
        writer.declare(*spec)
    expect(lambda: sum(prod(shape) * BITS[dtype] // 8 for _, dtype, shape in specs))
    writer.close(produce, counter())


def open_writer(
    path: AnyPath,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    atomic: bool | None,
) -> CheckpointWriter:
    """For tensors that are not known in advance."""
    limit = _limit(path, max_shard_size)
    return CheckpointWriter(path, _pairs(metadata), limit, atomic, False, True)


def _pairs(metadata: Mapping[str, str] | None) -> tuple[tuple[str, str], ...] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict or None, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map str to str, not {shown(key)} to {shown(value)}")
    return tuple(metadata.items())


def _limit(path: AnyPath, max_shard_size: int | str | None) -> int:
    if max_shard_size is None:
        return 0
    size = parse_size(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    if size == 0:
        raise ValueError("max_shard_size must be positive, or None for a single file")
    name = os.fsdecode(path)
    if name.endswith((".safetensors", ".json")) and not os.path.exists(name):
        warnings.warn(
            f"{name!r} is named like a file, but becomes a folder, since a shard size is given",
            stacklevel=users_level(),
        )
    return size
