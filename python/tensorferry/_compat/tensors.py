"""The insides of sparse tensors and of DTensor, which is imported late because that is slow."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import find


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    try:
        return tensor._indices(), tensor._values()
    except AttributeError:
        coalesced = tensor.coalesce()
        return coalesced.indices(), coalesced.values()


def dtensor_around(
    shard: Tensor,
    mesh: Any,
    placements: tuple[Any, ...],
    shape: torch.Size,
    stride: tuple[int, ...],
) -> Tensor:
    """The shard stays on its device, whatever the mesh's is."""
    from torch.distributed.tensor import DTensor

    make_spec = find("torch.distributed.tensor._dtensor_spec", "DTensorSpec")
    make_meta = find("torch.distributed.tensor._dtensor_spec", "TensorMeta")
    if make_spec and make_meta:
        spec = make_spec(mesh, placements, tensor_meta=make_meta(shape, stride, shard.dtype))
        return DTensor(shard, spec, requires_grad=False)
    moved = DTensor.from_local(shard, mesh, placements, run_check=False, shape=shape, stride=stride)
    return moved.to(shard.device)


def distribute_own_copy(whole: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """A DTensor cut from this rank's own copy. No other rank need take part."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:  # From 2.7.
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicated.redistribute(placements=placements)
