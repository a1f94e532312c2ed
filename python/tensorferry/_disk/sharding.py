"""DTensors, whose shards are what goes to disk."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import distribute_own_copy, dtensor_around
from .tensor import DiskTensor

_UNSHARDED = frozenset([Tensor, torch.nn.Parameter, DiskTensor])


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. There can be none before that slow import has happened."""
    if type(tensor) in _UNSHARDED:  # A step asks this a dozen times about each tensor.
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Any) -> Any:
    """This rank's part of a DTensor, sharing its memory. Anything else is its own."""
    if type(tensor) in _UNSHARDED or not is_sharded(tensor):
        return tensor
    return (tensor.detach() if tensor.requires_grad else tensor).to_local()


def shard_for(param: Any, tensor: Any) -> Any:
    """The elements of a gradient or a state that go with this rank's part of the parameter."""
    if is_sharded(tensor):
        if not is_sharded(param):
            tensor = tensor.full_tensor()
        elif tensor.placements != param.placements:
            tensor = tensor.redistribute(placements=param.placements)
    elif is_sharded(param) and tensor.shape == param.shape != local_shard(param).shape:
        tensor = distribute_own_copy(tensor, param.device_mesh, param.placements)
    return local_shard(tensor)


def sharded_like(tensor: Any, shard: Tensor) -> Tensor:
    sharding = Sharding.of(tensor)
    return sharding.around(shard) if sharding else shard


class Sharding(NamedTuple):
    """What makes a DTensor of a local shard."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Any) -> Sharding | None:
        if not is_sharded(tensor):
            return None
        return Sharding(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())

    def around(self, shard: Tensor) -> Tensor:
        return dtensor_around(shard, self.mesh, self.placements, self.shape, self.stride)

    def describe(self) -> Any:
        """As plain data. A dimension is a shard, a reduction a partial value, None a replica."""
        codes = [getattr(p, "dim", getattr(p, "reduce_op", None)) for p in self.placements]
        return codes, tuple(self.shape), self.stride

    @staticmethod
    def described(description: Any, mesh: Any) -> Sharding:
        from torch.distributed.tensor import Partial, Replicate, Shard

        codes, shape, stride = description
        placements = tuple(
            Replicate() if code is None else Shard(code) if isinstance(code, int) else Partial(code)
            for code in codes
        )
        return Sharding(mesh, placements, torch.Size(shape), stride)
