"""Tensors to load into."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._io.memory import SMALLEST_PLACED, place

CPU = torch.device("cpu")
_WIDEST_ITEM = 16


def empty_tensors(
    wanted: Sequence[tuple[torch.dtype, Sequence[int], int]],
    device: torch.device,
    alignment: int = 1,
) -> list[Tensor]:
    """A tensor with a storage of its own for each (dtype, shape, file offset) of one batch."""
    placed: dict[int, tuple[int, int, int]] = {}
    if device.type == "cpu":
        for index, (dtype, shape, offset) in enumerate(wanted):
            size = math.prod(shape) * dtype.itemsize
            if size >= SMALLEST_PLACED:
                placed[index] = (offset, size, max(alignment, dtype.itemsize))
    memory = dict(zip(placed, place(list(placed.values())), strict=True))
    return [
        tensor_over(memory[index], dtype, shape)
        if index in memory
        else torch.empty(shape, dtype=dtype, device=device)
        for index, (dtype, shape, _) in enumerate(wanted)
    ]


def empty_bytes(ranges: Sequence[tuple[int, int]], device: torch.device) -> list[Tensor]:
    """A uint8 tensor for each (file offset, size), whose storage is aligned for any dtype."""
    wanted = [(torch.uint8, (size,), offset) for offset, size in ranges]
    return empty_tensors(wanted, device, _WIDEST_ITEM)


def tensor_over(memory: memoryview, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    # Detached, it is a tensor in its own right and not a view of a flat one.
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()
