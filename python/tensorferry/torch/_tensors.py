"""Tensors to load into."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._io.memory import allocate_large

CPU = torch.device("cpu")
_WIDEST_ITEM = 16


def empty_tensors(
    wanted: Sequence[tuple[torch.dtype, Sequence[int], int]],
    device: torch.device,
    alignment: int = 1,
) -> list[Tensor]:
    """A tensor with a storage of its own for each (dtype, shape, file offset) of one batch."""
    ranges = [
        (offset, math.prod(shape) * dtype.itemsize, max(alignment, dtype.itemsize))
        for dtype, shape, offset in wanted
    ]
    large = allocate_large(ranges) if device.type == "cpu" else [None] * len(ranges)
    return [
        tensor_over(memory, dtype, shape)
        if memory
        else torch.empty(shape, dtype=dtype, device=device)
        for memory, (dtype, shape, _) in zip(large, wanted, strict=True)
    ]


def empty_bytes(ranges: Sequence[tuple[int, int]], device: torch.device) -> list[Tensor]:
    """A uint8 tensor for each (file offset, size), whose storage is aligned for any dtype."""
    wanted = [(torch.uint8, (size,), offset) for offset, size in ranges]
    return empty_tensors(wanted, device, _WIDEST_ITEM)


def tensor_over(memory: memoryview, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    # Detached, it is a tensor in its own right and not a view of a flat one.
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()
