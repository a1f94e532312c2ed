"""Which tensors of a state dict are other names for the same memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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


def overwritten(
    group: list[Extent], state: Mapping[str, Any], values: Mapping[str, Tensor]
) -> list[str]:
    """The names in a group whose values don't survive being copied in, in the state's order."""
    begins = {
        extent.name: extent.begin - group[0].begin
        for extent in group
        if (value := values.get(extent.name)) is not None
        and value.shape == state[extent.name].shape
        and not value.is_meta
    }
    if len(begins) < 2:
        return []
    # A rehearsal, since hooks may have changed the real thing. In bytes, so that NaN equals NaN.
    size = max(extent.end for extent in group) - group[0].begin
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    copies = {}
    for name in filter(begins.__contains__, state):
        target = state[name]
        shape = (*target.shape, target.itemsize)
        strides = (*(stride * target.itemsize for stride in target.stride()), 1)
        data = values[name].to("cpu", target.dtype).reshape(-1).view(torch.uint8).view(shape)
        copies[name] = memory.as_strided(shape, strides, begins[name]).copy_(data), data
    return [name for name, (held, data) in copies.items() if not torch.equal(held, data)]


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
