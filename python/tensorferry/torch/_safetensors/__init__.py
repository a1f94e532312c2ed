"""Dicts of tensors in safetensors files."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._formats.safetensors.framework import Framework, load_all
from ..._formats.safetensors.open_file import OpenSafetensors, check_backend
from ..._io.progress import reporting
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .loading import Device, Torch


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
