"""Dicts of tensors in safetensors files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._disk.tensor import DiskTensor, batches
from ..._formats.safetensors.framework import Framework, load_all
from ..._formats.safetensors.header import Spec
from ..._formats.safetensors.open_file import OpenSafetensors, check_backend
from ..._formats.safetensors.writer import SafetensorsWriter
from ..._io.progress import reporting
from ..._torch_memory import engine_reaches, refuse_bad_tensor
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .dtypes import spec_of
from .loading import Device, Torch

# Some loaders take a file with no metadata, but not one whose metadata lacks a format.
_IMPLIED_METADATA = {"format": "pt"}


def save_file(
    tensors: Mapping[str, Tensor],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    atomic: bool | None = None,
    progress: Progress = None,
) -> None:
    """Save tensors of any strides as safetensors: atomic, durable and checksummed.

    Tensors that share memory are each saved in full. `save_model` saves them once.
    `atomic` is as for `tensorferry.write`.
    """
    write_file(tensors, filename, metadata, atomic=atomic, progress=progress)


def write_file(
    tensors: Mapping[str, Tensor],
    path: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    atomic: bool | None = None,
    follow: bool = False,
    progress: Progress = None,
) -> None:
    """`save_file`, but with `follow` the path is treated as torch.save treats it."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of tensors, not {type(tensors).__name__}")
    specs = []
    direct: dict[str, Tensor] = {}
    bounced: dict[str, Tensor] = {}
    on_disk: dict[str, DiskTensor] = {}
    for name, tensor in tensors.items():
        specs.append(checked_spec(name, tensor))
        if isinstance(tensor, DiskTensor):
            on_disk[name] = tensor
        else:
            is_direct = tensor.is_cpu or engine_reaches(tensor.device)
            (direct if is_direct else bounced)[name] = tensor
            if is_direct and not atomic:
                refuse_bad_tensor(tensor)

    def produce() -> None:
        writer.write([(name, direct[name]) for name in writer.entries if name in direct])
        for name in filter(bounced.__contains__, writer.entries):
            writer.write([(name, bounced[name].detach().cpu())])
        names = list(on_disk)
        for batch in batches(list(on_disk.values())):
            writer.write([(names[at], piece) for at, piece in batch])

    wait_for(path)
    with (
        reporting(progress),
        SafetensorsWriter(
            path, specs, metadata, implied_metadata=_IMPLIED_METADATA, atomic=atomic, follow=follow
        ) as writer,
    ):
        writer.fill(produce)


def checked_spec(name: str, tensor: object) -> Spec:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise TypeError(f"tensor {name!r} is on the meta device, and has no values to save")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"tensor {name!r} is {kind}, and safetensors holds only dense tensors")
    return spec_of(name, tensor.dtype, tensor.shape)


def load_file(
    filename: AnyPath, device: Device = "cpu", *, backend: str = "mmap", progress: Progress = None
) -> dict[str, Tensor]:
    """Load a safetensors file, a shard index or a model's folder, and check its checksums.

    Raises FormatError for a damaged or foreign file, and ChecksumError for changed bytes.
    """
    check_backend(backend)
    wait_for(filename)
    with reporting(progress):
        return load_all(filename, Torch(device))


class safe_open(OpenSafetensors[Any]):
    """Open a safetensors file, to read tensors or parts of them as they are needed."""

    def __init__(
        self,
        filename: AnyPath,
        framework: str = "pt",
        device: Device = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        check_backend(backend)
        wait_for(filename)
        super().__init__(filename, _choose(framework, device))


def _choose(framework: str, device: Device) -> Framework[Any]:
    if framework in ("pt", "torch", "pytorch"):
        return Torch(device)
    if framework not in ("np", "numpy"):
        raise ValueError(f"framework must be 'pt' or 'numpy', not {framework!r}")
    if device is not None and str(device) != "cpu":
        raise ValueError(f"NumPy arrays can't be on the device {device!r}")
    from ..._numpy_arrays import NumPy  # torch does not require NumPy.

    return NumPy()
