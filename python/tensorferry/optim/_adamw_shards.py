"""Tensors that belong to a parameter, when that parameter is a DTensor."""

from typing import Any

from torch import Tensor

from .._compat.tensors import distribute_own_copy
from ._offload_shelf import Sharding
from ._swapping import is_sharded, local_shard


def shard_for(param: Any, tensor: Any) -> Tensor:
    """The elements of a gradient or a state that go with this rank's part of the parameter."""
    if is_sharded(tensor):
        if not is_sharded(param):
            tensor = tensor.full_tensor()
        elif tensor.placements != param.placements:
            tensor = tensor.redistribute(placements=param.placements)
    elif is_sharded(param) and tensor.shape == param.shape != local_shard(param).shape:
        tensor = distribute_own_copy(tensor, param.device_mesh, param.placements)
    return local_shard(tensor)


def sharded_like(param: Any, shard: Tensor) -> Tensor:
    sharding = Sharding.of(param)
    return sharding.around(shard) if sharding else shard
