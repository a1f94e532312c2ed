"""Tensors that belong to a parameter, when that parameter is a DTensor."""

from typing import Any

from torch import Tensor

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
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    return local_shard(tensor)


def sharded_like(param: Any, shard: Tensor) -> Tensor:
    sharding = Sharding.of(param)
    return sharding.around(shard) if sharding else shard
