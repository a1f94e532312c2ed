"""Which tensors of a state dict are other names for the same memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    """The addresses that a tensor's items lie between."""

    device: str
    begin: int
    end: int
    is_dense: bool  # Each byte belongs to exactly one item.
    name: str

    def covers(self, other: Extent) -> bool:
        """Whether the other's bytes are all this one's. They must be of one group."""
        return self.is_dense and self.begin <= other.begin and other.end <= self.end


def overlapping(state: Mapping[str, object]) -> Iterator[list[Extent]]:
    """Groups of extents that overlap. Each plain tensor that has memory is in exactly one."""
    extents = sorted(
        _extent(name, value)
        for name, value in state.items()
        if isinstance(value, Tensor) and _has_plain_memory(value)
    )
    group: list[Extent] = []
    end = 0
    for extent in extents:
        if group and (extent.device != group[0].device or extent.begin >= end):
            yield group
            group, end = [], 0
        group.append(extent)
        end = max(end, extent.end)
    if group:
        yield group


def _has_plain_memory(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0
    )


def _extent(name: str, tensor: Tensor) -> Extent:
    items, is_dense = 1, True
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1:
            is_dense = is_dense and stride == items
            items += (length - 1) * stride
    begin = tensor.data_ptr()
    return Extent(str(tensor.device), begin, begin + items * tensor.itemsize, is_dense, name)
