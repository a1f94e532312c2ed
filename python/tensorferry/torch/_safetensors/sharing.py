"""Which tensors of a state dict are other names for the same memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._disk.tensor import DiskTensor, view_of
from ..._disk.view import is_dense
from ..._io.strides import spanned_items


class Footprint(NamedTuple):
    """The addresses that a tensor's items lie between."""

    device: str
    begin: int
    end: int
    is_dense: bool  # Each byte belongs to exactly one item.
    name: str

    def covers(self, other: Footprint) -> bool:
        """Whether the other's bytes are all this one's. They must be of one group."""
        return self.is_dense and self.begin <= other.begin and other.end <= self.end


def overlapping(state: Mapping[str, object]) -> Iterator[list[Footprint]]:
    """Groups of footprints that overlap. Each plain tensor that has memory is in exactly one."""
    footprints = sorted(
        _footprint(name, value)
        for name, value in state.items()
        if isinstance(value, Tensor) and (_has_plain_memory(value) or _has_disk_space(value))
    )
    group: list[Footprint] = []
    end = 0
    for footprint in footprints:
        if group and (footprint.device != group[0].device or footprint.begin >= end):
            yield group
            group, end = [], 0
        group.append(footprint)
        end = max(end, footprint.end)
    if group:
        yield group


def overwritten(
    group: list[Footprint], state: Mapping[str, Any], values: Mapping[str, Tensor]
) -> list[str]:
    """The names in a group whose values don't survive being copied in, in the state's order."""
    begins = {
        footprint.name: footprint.begin - group[0].begin
        for footprint in group
        if (value := values.get(footprint.name)) is not None
        and value.shape == state[footprint.name].shape
        and not value.is_meta
    }
    if len(begins) < 2:
        return []
    # A rehearsal, since hooks may have changed the real thing. In bytes, so that NaN equals NaN.
    size = max(footprint.end for footprint in group) - group[0].begin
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


def _has_disk_space(tensor: Tensor) -> bool:
    return isinstance(tensor, DiskTensor) and tensor.numel() > 0


def _footprint(name: str, tensor: Tensor) -> Footprint:
    if isinstance(tensor, DiskTensor):
        view = view_of(tensor)
        return Footprint(f"disk {id(view.storage)}", *view.byte_range(), is_dense(tensor), name)
    begin, size = tensor.data_ptr(), spanned_items(tensor.shape, tensor.stride()) * tensor.itemsize
    return Footprint(str(tensor.device), begin, begin + size, is_dense(tensor), name)
