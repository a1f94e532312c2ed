"""The insides of torch.optim."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .lookup import find

if TYPE_CHECKING:
    from .._native import _Step

_Class = TypeVar("_Class", bound=type)

_preserve_dtypes = find("torch.optim", "preserve_state_dtype_on_load")
_dtype_choice = find("torch.optim.optimizer", "_preserve_state_dtype_on_load")
_REGISTERS = [name for name in vars(Optimizer) if name.startswith("register_") and "hook" in name]


def unscales_in_step_if(condition: Callable[[Any], bool]) -> Callable[[_Class], _Class]:
    """Make GradScaler set `grad_scale` and `found_inf`, and leave the unscaling to the step."""

    def decorate(kind: _Class) -> _Class:
        kind._step_supports_amp_scaling = property(condition)  # type: ignore[attr-defined]
        return kind

    return decorate


def keeping_dtypes(keep: bool) -> AbstractContextManager[object]:
    """In a release that can't be told to, loading casts state to its parameter's dtype."""
    return _preserve_dtypes(keep) if _preserve_dtypes else nullcontext()


def uncast(loaded: Any, given: Any) -> Any:
    """A parameter's loaded state, with the casts undone that such a release made of `given`."""
    if _preserve_dtypes:
        return loaded
    if isinstance(loaded, Tensor) and isinstance(given, Tensor):
        return given.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(given, dict):
        # torch has a rule of its own for "step", in every release.
        keys = (key for key in loaded if key in given and key != "step")
        loaded.update({key: uncast(loaded[key], given[key]) for key in keys})
    elif type(loaded) in (list, tuple) and type(given) is type(loaded):
        return type(loaded)(map(uncast, loaded, given))
    return loaded


def is_asked_to_keep_dtypes() -> bool:
    """Whether the caller is within torch.optim.preserve_state_dtype_on_load()."""
    if not _preserve_dtypes:
        return False
    if _dtype_choice is not None:
        return bool(_dtype_choice.get())
    param = torch.zeros(1, dtype=torch.float32, device="cpu")
    trial = torch.optim.SGD([param])
    saved = trial.state_dict() | {"state": {0: {"momentum_buffer": param.double()}}}
    with warnings.catch_warnings(action="ignore"):  # torch warns when it casts.
        trial.load_state_dict(saved)
    return trial.state[param]["momentum_buffer"].dtype is torch.float64


class PassingHook:
    """A place for a hook that lasts for one call, as the first or the last of its kind.

    It goes into a copy of the optimizer's table, which an interrupted call may be walking over.
    """

    _KEY = -1  # Handles count from 0.

    def __init__(self, optimizer: Optimizer, register: str, *, first: bool) -> None:
        self._name = _table_of(optimizer, register)
        self._first = first

    def using(self, optimizer: Optimizer, hook: Callable[..., Any]) -> _Step:
        before = vars(optimizer)[self._name]
        table = before.copy()
        table[self._KEY] = hook
        table.move_to_end(self._KEY, last=not self._first)
        return vars(optimizer).update, {self._name: table}, {self._name: before}


def step_pre_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return list(vars(optimizer)[_table_of(optimizer, "register_step_pre_hook")].values())


def hand_over_hooks(optimizer: Optimizer, wrapper: Optimizer) -> None:
    """Step hooks move to the wrapper, and the two share the others. Handles stay good."""
    for register in _REGISTERS:
        name = _table_of(optimizer, register)
        table = vars(wrapper)[name] = vars(optimizer)[name]
        if register.startswith("register_step_"):
            vars(optimizer)[name] = type(table)()


def _table_of(optimizer: Optimizer, register: str) -> str:
    """The attribute in which a method such as register_step_pre_hook keeps its hooks."""

    def marker(*_: object) -> None:
        pass

    with getattr(Optimizer, register)(optimizer, marker) as handle:
        tables = ((name, each) for name, each in vars(optimizer).items() if isinstance(each, dict))
        return next(name for name, table in tables if table.get(handle.id) is marker)
