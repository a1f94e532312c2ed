"""State that can't go to disk. It stays in memory, but never silently."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ..._disk.nested import Route
from ..._disk.sharding import is_sharded, local_shard
from ..._disk.tensor import DiskTensor
from .checks import MEMBERS
from .state import can_swap

_SCALARS = frozenset([bool, int, float, str, type(None)])
_NOT_STATE = (Parameter, DiskTensor, Module, Optimizer, type, FunctionType, ModuleType)
# Below this, what is outside `state` is taken for tables and settings.
_MOST_OUTSIDE = 1 << 20


def warn_if_kept(optimizer: Optimizer, param: Tensor, route: Route, leaf: Any) -> None:
    """If this part of a parameter's state has arrays that can't go to disk."""
    if type(leaf) in _SCALARS or leaf is param or can_swap(leaf):
        return
    if not any(_array_sizes(leaf, set(), is_state=True)):
        return
    name = f"state {route[0]!r}" if route else "state"
    if isinstance(leaf, Tensor) and leaf.is_sparse:
        _warn(optimizer, f"sparse {name}")
    else:
        kind = "DTensor of " * is_sharded(leaf) + type(local_shard(leaf)).__name__
        _warn(optimizer, f"{name} ({kind})")


def warn_of_state_elsewhere(optimizer: Optimizer) -> None:
    places = [(f"attribute {k!r}", v) for k, v in vars(optimizer).items()]
    for group in optimizer.param_groups:
        places += [(f"group option {k!r}", v) for k, v in group.items() if k not in MEMBERS]
    seen = {id(param) for group in optimizer.param_groups for param in group["params"]}
    seen |= {id(optimizer.state), id(optimizer.param_groups)}
    for name, value in places:
        if sum(_array_sizes(value, seen)) > _MOST_OUTSIDE:
            _warn(optimizer, name)


def _warn(optimizer: Optimizer, what: str) -> None:
    message = f"offload() leaves {type(optimizer).__name__}'s {what} in memory"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _array_sizes(value: Any, seen: set[int], *, is_state: bool = False) -> Iterator[int]:
    """The bytes of each tensor or array that a value is or holds, scalars aside."""
    if type(value) in _SCALARS or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, _NOT_STATE) and not (is_state and isinstance(value, Tensor)):
        return
    if isinstance(value, Tensor):
        if value.dim() and not value.is_meta:
            yield value.numel() * value.element_size()
        return
    if hasattr(type(value), "__array_interface__"):
        yield value.nbytes if value.ndim else 0
        return
    items: Iterable[Any]
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list | tuple | set | deque):
        items = value
    else:
        items = getattr(value, "__dict__", {}).values()
    for item in items:
        yield from _array_sizes(item, seen)
