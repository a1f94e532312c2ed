"""Saving tensors as safetensors: a dict of them, or one at a time."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from ..._disk.tensor import DiskTensor, batches, check_readable
from ..._formats.safetensors.header import Spec
from ..._formats.safetensors.writer import open_writer, write_tensors
from ..._io.progress import reporting
from ..._native import Guard
from ..._torch_memory import engine_reaches, refuse_bad_tensor
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .dtypes import spec_of


def save_file(
    tensors: Mapping[str, Tensor],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
    atomic: bool | None = None,
    progress: Progress = None,
) -> None:
    """Save tensors of any strides as safetensors: atomic, durable and checksummed.

    Tensors that share memory are each saved in full. `save_model` saves them once.
    With `max_shard_size`, `filename` is a folder, which gets shards and an index.
    `atomic` is as for `tensorferry.write`.
    """
    write_file(
        tensors, filename, metadata, max_shard_size=max_shard_size, atomic=atomic, progress=progress
    )


def write_file(
    tensors: Mapping[str, Tensor],
    path: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
    atomic: bool | None = None,
    follow: bool = False,
    progress: Progress = None,
) -> None:
    """`save_file`, but with `follow` the path is treated as torch.save treats it."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of tensors, not {type(tensors).__name__}")
    specs, values = [], []
    for name, tensor in tensors.items():
        specs.append(checked_spec(name, tensor))
        values.append(tensor)
        if not atomic:
            refuse_bad_tensor(tensor)
    wait_for(path)
    with reporting(progress):
        write_tensors(
            path,
            specs,
            lambda numbers: _batches_of([values[number] for number in numbers]),
            metadata,
            max_shard_size=max_shard_size,
            atomic=atomic,
            follow=follow,
        )


class TensorWriter:
    """Save tensors one at a time, for a checkpoint that does not fit in memory.

    The arguments are those of `save_file`. The old checkpoint is replaced when the with block
    ends, or by `close`. After an exception, or if the writer is dropped, it stays as it was.
    """

    __module__ = "tensorferry.torch"

    def __init__(
        self,
        path: AnyPath,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
        *,
        atomic: bool | None = None,
    ) -> None:
        wait_for(path)
        self._writer = open_writer(path, metadata, max_shard_size, atomic)
        self._path = os.path.abspath(path)
        self._is_published = False
        self._lock = threading.RLock()

    def add(self, name: str, tensor: Tensor) -> None:
        """Write a tensor, which may then be changed or dropped. A repeated name is a ValueError."""
        spec = checked_spec(name, tensor)
        refuse_bad_tensor(tensor)
        check_readable([tensor])
        with self._turn():
            self._writer.add(*spec, lambda _: _batches_of([tensor]))

    def close(self) -> None:
        """Put the checkpoint in place. Raises if an earlier write has failed."""
        with self._turn():
            if not self._is_published:
                wait_for(self._path)
                self._writer.close(lambda _: (), None)
                self._is_published = True

    def _turn(self) -> Guard:
        return Guard((self._lock.acquire, self._lock.release))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            with self._turn():
                self._writer.discard()


def checked_spec(name: str, tensor: object) -> Spec:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise TypeError(f"tensor {name!r} is on the meta device, and has no values to save")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"tensor {name!r} is {kind}, and safetensors holds only dense tensors")
    return spec_of(name, tensor.dtype, tensor.shape)


def _batches_of(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Their values in order. Those on disk are read as one stream, whatever lies between them."""
    on_disk = {at: each for at, each in enumerate(tensors) if isinstance(each, DiskTensor)}
    places = list(on_disk)
    batch: list[Tensor] = []
    done = 0
    for pieces in batches(list(on_disk.values())) if on_disk else ():
        for which, piece in pieces:
            batch = yield from _extended(batch, tensors[done : places[which]])
            batch.append(piece)
            done = places[which] + 1
        yield batch
        batch = []
    yield (yield from _extended(batch, tensors[done:]))


def _extended(
    batch: list[Tensor], tensors: Sequence[Tensor]
) -> Generator[list[Tensor], None, list[Tensor]]:
    """Add tensors in memory. One that has to be copied to the host ends a batch."""
    for tensor in tensors:
        if isinstance(tensor, DiskTensor):
            continue  # It is empty.
        batch.append(tensor)
        if not (tensor.is_cpu or engine_reaches(tensor.device)):
            yield batch
            batch = []
    return batch
