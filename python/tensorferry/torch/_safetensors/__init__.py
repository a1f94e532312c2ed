"""Dicts of tensors in safetensors files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._formats.safetensors.framework import Framework
from ..._formats.safetensors.loading import check_backend, load_all, refuse_contents, stock_error
from ..._formats.safetensors.open_file import OpenSafetensors
from ..._io.progress import reporting
from ..._types import AnyPath, Progress
from .._background.queue import wait_for
from .loading import Device, Torch


def load_file(
    filename: AnyPath,
    device: Device = "cpu",
    *,
    keys: Iterable[str] | None = None,
    dtype: torch.dtype | None = None,
    mmap: bool = False,
    check: bool = True,
    backend: str = "mmap",
    progress: Progress = None,
) -> dict[str, Tensor]:
    """Load a safetensors file, a shard index or a model's folder, and check its checksums.

    `keys` names the only tensors to read. `dtype` casts the floating-point ones on the way.
    With `mmap`, tensors are copy-on-write views of the page cache, which processes share.
    Raises FormatError for a damaged or foreign file and, unless `check` is off, ChecksumError for
    changed bytes.
    """
    check_backend(backend)
    refuse_contents(filename)
    wait_for(filename)
    with reporting(progress):
        return load_all(filename, Torch(device, dtype), keys=keys, mmap=mmap, check=check)


class safe_open(OpenSafetensors[Any]):
    """Open a safetensors file, index or folder, to read tensors or parts as they are needed."""

    def __init__(
        self,
        filename: AnyPath,
        framework: str = "pt",
        device: Device = "cpu",
        *,
        check: bool = True,
        backend: str = "mmap",
    ) -> None:
        check_backend(backend)
        refuse_contents(filename)
        wait_for(filename)
        super().__init__(filename, _choose(framework, device), check=check)


def _choose(framework: str, device: Device) -> Framework[Any]:
    if framework in ("pt", "torch", "pytorch"):
        return Torch(device)
    if framework not in ("np", "numpy"):
        raise stock_error(ValueError(f"framework must be 'pt' or 'numpy', not {framework!r}"))
    if device is not None and str(device) != "cpu":
        raise stock_error(ValueError(f"NumPy arrays can't be on the device {device!r}"))
    from ..._numpy_arrays import NumPy  # torch does not require NumPy.

    return NumPy()
