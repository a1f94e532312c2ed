"""Which of an optimizer's tensors go to disk, and whether a saved state suits it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..._compat.tensors import distribute_own_copy, is_composite
from ..._disk.nested import Route, mapped, replaced
from ..._disk.sharding import is_sharded, local_shard, sharded_like
from ..._disk.store import StoreBacking
from ..._disk.tensor import DiskTensor, fill, wrap
from ..._disk.view import View, strides_like
from .._base import Saved
from .checks import check_group, probe_state

# Beside "state" in a file, but not in AdamW's: the dtype that each parameter had.
PARAM_DTYPES = "param_dtypes"


def can_swap(value: Any) -> bool:
    """Whether it is a dense tensor, and more than a scalar such as a step count."""
    return isinstance(value, DiskTensor) or (
        (type(value) is Tensor or (is_sharded(value) and not is_composite(local_shard(value))))
        and value.dim() > 0
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def belongs_on_disk(value: object, param: Tensor) -> bool:
    """A view of the parameter takes no memory, and has to go on being one."""
    if not can_swap(value):
        return False
    if isinstance(local_shard(param), DiskTensor):
        return True
    shard, address = local_shard(value), local_shard(param).data_ptr()
    return isinstance(shard, DiskTensor) or not address or shard.data_ptr() != address


def to_disk(
    backing: StoreBacking, states: Mapping[Tensor, Any], *, loading: bool
) -> dict[Tensor, Any]:
    """The states, with each Saved copied to disk."""
    pairs = []

    def place(saved: Saved, param: Tensor, *, is_part: bool = False) -> Tensor:
        shard, like = local_shard(saved.tensor), local_shard(param)
        # Fused kernels need a loaded state laid out like its parameter.
        follows = loading and not is_part and shard.shape == like.shape
        strides = strides_like(like if follows else shard)
        storage = backing.allocate(shard.numel() * saved.dtype.itemsize)
        device = (like if loading else shard).device
        pairs.append((View.over(storage, saved.dtype, shard.shape, device, strides), shard))
        return sharded_like(saved.tensor, wrap(pairs[-1][0]))

    def place_part(part: Tensor, param: Tensor) -> Any:
        if can_swap(part):
            return place(Saved(part, part.dtype), param, is_part=True)
        return torch.empty_like(part, device=param.device).copy_(part)

    def place_all(saved: Saved, param: Tensor) -> Any:
        if is_composite(saved.tensor):
            return replaced(saved.tensor, Tensor, lambda part: place_part(part, param))
        return place(saved, param)

    placed = {
        param: replaced(state, Saved, lambda saved, param=param: place_all(saved, param))  # type: ignore[misc]
        for param, state in states.items()
    }
    fill(pairs)
    return placed


def accept(
    optimizer: Optimizer, packed: StateDict, params: dict[Any, Tensor], keep_dtypes: bool
) -> dict[Any, Any]:
    """The states of a state dict, to be loaded. Raises ValueError if they don't suit."""
    if strays := packed["state"].keys() - params.keys():
        raise ValueError(f"the state has entries for no parameter: {sorted(map(repr, strays))}")
    # Switches come and go between releases of torch, but the numbers say which optimizer it is.
    numbers = {key for key, value in optimizer.defaults.items() if type(value) in (float, tuple)}
    states = dict(packed["state"])
    for group in packed["param_groups"]:
        if lacking := numbers - group.keys():
            name = type(optimizer).__name__
            raise ValueError(f"this is not {name}'s state: a group lacks {sorted(lacking)}")
        check_group(optimizer, group)
        known = probe_state(optimizer, group)
        for index in states.keys() & group["params"]:
            keep = keep_dtypes or packed.get(PARAM_DTYPES, {}).get(index) == params[index].dtype
            states[index] = _accept_one(states[index], index, params[index], known, keep)
    return states


def _accept_one(
    state: Any, index: int, param: Any, known: Mapping[Any, bool], keep_dtype: bool
) -> Any:
    def check(route: Route, saved: Any) -> Any:
        if is_composite(saved):
            return Saved(saved, saved.dtype)
        if not can_swap(saved):
            return saved.clone() if isinstance(saved, Tensor) else saved
        is_whole = not (is_sharded(saved) or isinstance(saved, DiskTensor))
        if is_whole and is_sharded(param) and saved.shape == param.shape:
            saved = distribute_own_copy(saved, param.device_mesh, param.placements)
        shape, expected = (tuple(local_shard(each).shape) for each in (saved, param))
        if known.get(route[0]) and shape != expected:
            raise ValueError(
                f"{route[0]} of parameter {index} has shape {shape}, and the parameter {expected}"
            )
        return Saved(saved, param.dtype if route[0] in known and not keep_dtype else saved.dtype)

    return mapped(state, check, whole=True)
