"""Checking a saved state against an offloaded optimizer, and making tensors of it one by one."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.tensors import distribute_own_copy
from ..._errors import FormatError
from ..._native import empty
from ...torch._tensors import tensor_over
from .._offload_shelf import Route, Sharding, Swapped, can_swap, leaves, mapped
from .._state_file import OnDisk, StateReader
from .._swapping import is_sharded, local_shard
from .partial_step import check_group, probe_state

# Beside "state" in a file: how each tensor is sharded that is not sharded like its parameter.
SHARDINGS = "shardings"
# Beside it too, but not in AdamW's files: the dtype that each parameter had.
PARAM_DTYPES = "param_dtypes"


def file_key(route: Route) -> Hashable:
    return route[0] if len(route) == 1 else route


def describe_shardings(
    states: Mapping[Tensor, Any], params: Mapping[int, Tensor]
) -> dict[Any, Any]:
    return {
        (index, route): _describe(leaf.sharding)
        for index, param in params.items()
        for route, leaf in leaves(states.get(param))
        if isinstance(leaf, Swapped) and leaf.sharding != Sharding.of(param)
    }


def _describe(sharding: Sharding | None) -> Any:
    if sharding is None:
        return None
    # A dimension for a shard, a reduction for a partial value, None for a replica.
    placements = [getattr(p, "dim", getattr(p, "reduce_op", None)) for p in sharding.placements]
    return placements, tuple(sharding.shape), sharding.stride


def _sharding_from(description: Any, param: Any) -> Sharding | None:
    if description is None:
        return None
    from torch.distributed.tensor import Partial, Replicate, Shard

    codes, shape, stride = description
    placements = tuple(
        Replicate() if code is None else Shard(code) if isinstance(code, int) else Partial(code)
        for code in codes
    )
    return Sharding(param.device_mesh, placements, torch.Size(shape), stride)


def params_by_index(saved_groups: Any, groups: list[dict[str, Any]]) -> dict[int, Tensor]:
    """The parameter that each key of a state dict's "state" stands for."""
    ours, theirs = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if ours != theirs:
        raise ValueError(
            f"the state is for groups of {theirs} parameters, and the optimizer has {ours}"
        )
    return {
        index: param
        for saved, group in zip(saved_groups, groups, strict=True)
        for index, param in zip(saved["params"], group["params"], strict=True)
    }


class Source(NamedTuple):
    """A saved tensor, and what it is to become."""

    saved: Tensor | OnDisk
    dtype: torch.dtype
    sharding: Sharding | None

    @property
    def size(self) -> int:
        shape = (
            self.saved.shape if isinstance(self.saved, OnDisk) else local_shard(self.saved).shape
        )
        return math.prod(shape) * max(self.dtype.itemsize, self.saved.dtype.itemsize)


class Incoming(NamedTuple):
    """The saved state of one parameter."""

    position: int
    param: Tensor
    state: Any
    sources: dict[Route, Source]


def plan_loading(optimizer: Optimizer, packed: dict[str, Any], keep_dtypes: bool) -> list[Incoming]:
    """Raise ValueError if the state does not suit the optimizer. Nothing is changed."""
    params = params_by_index(packed["param_groups"], optimizer.param_groups)
    if strays := packed["state"].keys() - params.keys():
        raise ValueError(f"the state has entries for no parameter: {sorted(map(repr, strays))}")
    # Switches come and go between releases of torch, but the numbers say which optimizer it is.
    numbers = {key for key, value in optimizer.defaults.items() if type(value) in (float, tuple)}
    incoming: dict[int, Incoming] = {}
    for group in packed["param_groups"]:
        if lacking := numbers - group.keys():
            name = type(optimizer).__name__
            raise ValueError(f"this is not {name}'s state: a group lacks {sorted(lacking)}")
        check_group(optimizer, group)
        known = probe_state(optimizer, group)
        for index in packed["state"].keys() & group["params"]:
            state = packed["state"][index]
            keep = keep_dtypes or packed.get(PARAM_DTYPES, {}).get(index) == params[index].dtype
            sources = {
                route: _source(packed, index, params[index], route, leaf, known, keep)
                for route, leaf in leaves(state)
                if isinstance(leaf, OnDisk) or can_swap(leaf)
            }
            incoming[index] = Incoming(index, params[index], state, sources)
    return [incoming[index] for index in packed["state"]]


def _source(
    packed: dict[str, Any],
    index: int,
    param: Tensor,
    route: Route,
    saved: Tensor | OnDisk,
    known: Mapping[Any, bool],
    keep_dtype: bool,
) -> Source:
    shard_shape, shape = tuple(local_shard(param).shape), tuple(saved.shape)
    expected = shard_shape if isinstance(saved, OnDisk) else tuple(param.shape)
    if known.get(route[0]) and shape != expected:
        raise ValueError(
            f"{route[0]} of parameter {index} has shape {shape}, and the parameter {expected}"
        )
    if isinstance(saved, Tensor):
        sharding = Sharding.of(saved if is_sharded(saved) or shape != expected else param)
    elif is_sharded(param) and (index, route) in packed.get(SHARDINGS, ()):
        try:
            sharding = _sharding_from(packed[SHARDINGS][index, route], param)
        except (TypeError, ValueError) as error:
            raise FormatError(f"the sharding of parameter {index} is damaged: {error}") from error
    else:
        sharding = Sharding.of(param)
    dtype = param.dtype if route[0] in known and not keep_dtype else saved.dtype
    return Source(saved, dtype, sharding)


def read_sources(batch: Iterable[Incoming], file: StateReader | None) -> dict[Any, Tensor]:
    """The saved shard for each (position, route), in one request if they are in a file."""
    shards: dict[Any, Tensor] = {}
    reads = []
    for incoming in batch:
        for route, (saved, _, sharding) in incoming.sources.items():
            if isinstance(saved, OnDisk):
                shard = _empty(saved)
                reads.append((incoming.position, file_key(route), shard, 0))
            elif sharding and not is_sharded(saved):
                shard = local_shard(distribute_own_copy(saved, sharding.mesh, sharding.placements))
            else:
                shard = local_shard(saved)
            shards[incoming.position, route] = shard
    if file:
        file.read(reads)
    return shards


def _empty(saved: OnDisk) -> Tensor:
    size = math.prod(saved.shape) * saved.dtype.itemsize
    if not size:
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    return tensor_over(memoryview(empty(size)), saved.dtype, saved.shape)


def restore(incoming: Incoming, shards: Mapping[Any, Tensor]) -> Any:
    """The parameter's state, as the optimizer would have made it."""
    like = local_shard(incoming.param)

    def make(route: Route, leaf: Any) -> Any:
        if route not in incoming.sources:
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        _, dtype, sharding = incoming.sources[route]
        shard = shards[incoming.position, route]
        if shard.shape == like.shape and shard.stride() != like.stride():
            # Fused kernels need the state laid out like the parameter.
            shard = torch.empty_like(like, dtype=dtype).copy_(shard)
        shard = shard.to(like.device, dtype)
        return sharding.around(shard) if sharding else shard

    return mapped(incoming.state, make)
