"""Making a torch optimizer step some of its parameters at a time, and knowing when it can't."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]

_MEMBERS = ("params", "param_names")
_ACROSS = "its update of one parameter depends on all the others"
_WRAPS = "it runs another optimizer itself"
_REFUSED = {
    "LBFGS": _ACROSS,
    "FusedLAMB": _ACROSS,
    "FusedMixedPrecisionLamb": _ACROSS,
    "Prodigy": _ACROSS,
    "ZeroRedundancyOptimizer": _WRAPS,
    "PostLocalSGDOptimizer": _WRAPS,
    "AcceleratedOptimizer": _WRAPS,
}


def refusal(optimizer: Optimizer, reason: str) -> TypeError:
    return TypeError(f"{type(optimizer).__name__} can't be offloaded: {reason}")


def check_per_parameter(optimizer: Optimizer) -> None:
    """Refuse what can be known before a step."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _REFUSED:
            raise refusal(optimizer, _REFUSED[kind.__name__])
        if kind.__module__.startswith(f"{__package__}."):
            raise refusal(optimizer, "its state is on disk already")
    if any(isinstance(hook, _Guard) for hook in optimizer._optimizer_step_pre_hooks.values()):
        raise refusal(optimizer, "its state is on disk already")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise refusal(optimizer, "its step() needs a closure or other arguments") from None
    for group in optimizer.param_groups:
        check_group(optimizer, group)
    _check_state_keys(optimizer, optimizer.state)


def check_group(optimizer: Optimizer, group: Group) -> None:
    if group.get("differentiable"):
        raise refusal(optimizer, "with differentiable=True, autograd needs its state in memory")


def _check_state_keys(optimizer: Optimizer, state: Mapping[Any, Any]) -> None:
    for key in state:
        if not isinstance(key, Tensor):
            raise refusal(optimizer, f"its state[{key!r}] belongs to no one parameter")


def probe_state(optimizer: Optimizer, group: Group) -> dict[str, bool]:
    """The tensors that one of torch's own optimizers will keep for each parameter of a group.

    True for those with the parameter's shape. Of any other optimizer, nothing is assumed.
    """
    kind: Any = type(optimizer)
    if not kind.__module__.startswith("torch.optim"):
        return {}
    param = torch.ones(2, 3, dtype=torch.float32, device="cpu")
    param.grad = param.to_sparse() if kind is torch.optim.SparseAdam else param.clone()
    options = {key: value for key, value in group.items() if key not in _MEMBERS}
    options |= {"params": [param], "fused": None, "foreach": False, "capturable": False}
    try:
        trial = kind([options])
        trial.step()
    except (RuntimeError, TypeError, ValueError, KeyError):
        return {}
    return {key: t.shape == param.shape for key, t in trial.state[param].items() if _is_array(t)}


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class _Guard:
    """A hook that keeps an offloaded optimizer from being used behind its wrapper's back."""

    is_lifted = False

    def __call__(self, optimizer: Optimizer, *arguments: object) -> None:
        if not self.is_lifted:
            raise RuntimeError(
                f"this {type(optimizer).__name__} has its state on disk; "
                "use the optimizer that offload() returned"
            )


class Piecewise:
    """The only user of an optimizer's step, state_dict and load_state_dict."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._guard = _Guard()
        optimizer.register_step_pre_hook(self._guard)
        optimizer.register_state_dict_pre_hook(self._guard, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._guard, prepend=True)

    @contextmanager
    def allowed(self) -> Iterator[Optimizer]:
        self._guard.is_lifted = True
        try:
            yield self.optimizer
        finally:
            self._guard.is_lifted = False

    @contextmanager
    def lent(self, groups: list[Group], state: dict[Tensor, Any]) -> Iterator[Optimizer]:
        """The optimizer, with these in place of its own groups and state."""
        optimizer = self.optimizer
        own = optimizer.param_groups, optimizer.state
        try:
            optimizer.param_groups, optimizer.state = groups, defaultdict(dict, state)
            with self.allowed():
                yield optimizer
        finally:
            optimizer.param_groups, optimizer.state = own


class Step:
    """One step, taken in pieces.

    Some optimizers count their steps in a group or an attribute. So every piece starts from the
    same values there, and must end with the same ones too.
    """

    def __init__(self, piecewise: Piecewise, groups: list[Group]) -> None:
        self._piecewise = piecewise
        self._groups = groups
        self._counters = self._numbers()
        self._outcomes: dict[int | None, Group] = {}  # By group; None for the attributes.

    def _numbers(self) -> dict[str, Any]:
        attributes = vars(self._piecewise.optimizer)
        return {name: value for name, value in attributes.items() if type(value) in (int, float)}

    def take(
        self, members: Mapping[int, Sequence[int]], state: dict[Tensor, Any]
    ) -> dict[Tensor, Any]:
        """Step the parameters at these places in these groups, and give their new state."""
        pieces = {at: _piece_of(self._groups[at], places) for at, places in members.items()}
        with self._piecewise.lent(list(pieces.values()), state) as optimizer:
            vars(optimizer).update(self._counters)
            optimizer.step()
            _check_state_keys(optimizer, optimizer.state)
            self._compare(None, self._numbers())
            for at, piece in pieces.items():
                self._compare(at, {k: v for k, v in piece.items() if k not in _MEMBERS})
            return optimizer.state

    def _compare(self, at: int | None, values: Group) -> None:
        first = self._outcomes.setdefault(at, values)
        for key in first.keys() | values.keys():
            if not _are_equal(first.get(key), values.get(key)):
                raise refusal(self._piecewise.optimizer, f"its {key!r} depends on all parameters")

    def finish(self) -> None:
        for at, values in self._outcomes.items():
            if at is not None:
                group = self._groups[at]
                group.update(
                    (key, value)
                    for key, value in values.items()
                    if key not in group or not _are_equal(group[key], value)
                )


def _piece_of(group: Group, places: Sequence[int]) -> Group:
    piece = {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
    return piece | {key: [group[key][at] for at in places] for key in _MEMBERS if key in group}


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b)
    return a is b or (type(a) is type(b) and bool(a == b))
