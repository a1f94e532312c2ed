"""Making a torch optimizer step some of its parameters at a time, and knowing when it can't."""

from __future__ import annotations

import inspect
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.optim import step_pre_hooks
from ..._native import Guard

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
        if kind.__module__.startswith("tensorferry.optim."):
            raise refusal(optimizer, "its state is on disk already")
    if any(isinstance(hook, _Barrier) for hook in step_pre_hooks(optimizer)):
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


def _is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def probe_state(optimizer: Optimizer, group: Group) -> dict[str, bool]:
    """The tensors that one of torch's own optimizers will keep for each parameter of a group.

    True for those with the parameter's shape. Of any other optimizer, nothing is assumed.
    """
    kind: Any = type(optimizer)
    if not _is_torchs_own(optimizer):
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


class _Barrier:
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
        self._barrier = _Barrier()
        optimizer.register_step_pre_hook(self._barrier)
        optimizer.register_state_dict_pre_hook(self._barrier, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._barrier, prepend=True)

    def share(self, groups: list[Group], state: defaultdict[Tensor, Any]) -> None:
        """Give the optimizer these for good, unless a signal handler has found it in use."""
        if not self._barrier.is_lifted:
            self.optimizer.param_groups, self.optimizer.state = groups, state

    def allowed(self) -> Guard:
        return Guard(_setting(self._barrier, "is_lifted", True))

    def lent(self, groups: list[Group], state: dict[Tensor, Any]) -> Guard:
        """Allow the optimizer's use, with these in place of its own groups and state."""
        return Guard(
            _setting(self._barrier, "is_lifted", True),
            _setting(self.optimizer, "param_groups", groups),
            _setting(self.optimizer, "state", defaultdict(dict, state)),
        )


def _setting(owner: object, name: str, value: object) -> tuple[partial[None], object, object]:
    return partial(setattr, owner, name), value, getattr(owner, name)


class Step:
    """One step, or one call of another method that goes over the parameters, taken in pieces.

    Some optimizers count their steps in a group or an attribute. So every piece starts from the
    same values there, and must end with the same ones too.
    """

    def __init__(
        self, piecewise: Piecewise, groups: list[Group], method: Callable[[], object] | None = None
    ) -> None:
        self._piecewise = piecewise
        self._groups = groups
        self._method = method or piecewise.optimizer.step
        self._switches_mode = method is not None
        self._attributes = dict(vars(piecewise.optimizer))
        self._counters = self._numbers()
        self._outcomes: dict[int | None, Group] = {}  # By group; None for the attributes.
        self._idle_outcomes: dict[int | None, Group] = {}  # Of groups, when they were shown empty.

    def _numbers(self) -> dict[str, Any]:
        return {
            name: _copy_of(value)
            for name, value in vars(self._piecewise.optimizer).items()
            if _is_counter(value) or (self._switches_mode and isinstance(value, bool))
        }

    def _rewind(self) -> None:
        attributes = vars(self._piecewise.optimizer)
        for name in self._numbers().keys() | self._counters.keys():
            if name not in self._attributes:
                del attributes[name]
                continue
            value = attributes[name] = self._attributes[name]
            # In place, since others may hold the same tensor.
            if name in self._counters and not _are_equal(value, self._counters[name]):
                value.copy_(self._counters[name])

    def take(
        self, members: Mapping[int, Sequence[int]], state: dict[Tensor, Any]
    ) -> dict[Tensor, Any]:
        """Step the parameters at these places in these groups, and give their new state."""
        # torch's own never look from one group to another, so they are spared the empty ones.
        shown = members if _is_torchs_own(self._piecewise.optimizer) else range(len(self._groups))
        pieces = {at: _piece_of(self._groups[at], members.get(at, ())) for at in shown}
        optimizer = self._piecewise.optimizer
        with self._piecewise.lent(list(pieces.values()), state):
            self._rewind()
            self._method()
            _check_state_keys(optimizer, optimizer.state)
            self._compare(None, self._numbers())
            for at, piece in pieces.items():
                options = {k: v for k, v in piece.items() if k not in _MEMBERS}
                if at in members:
                    self._compare(at, options)
                else:
                    self._idle_outcomes[at] = options
            return optimizer.state

    def _compare(self, at: int | None, values: Group) -> None:
        first = self._outcomes.setdefault(at, values)
        for key in first.keys() | values.keys():
            if not _are_equal(first.get(key), values.get(key)):
                raise refusal(self._piecewise.optimizer, f"its {key!r} depends on all parameters")

    def finish(self) -> None:
        for at, values in (self._idle_outcomes | self._outcomes).items():
            if at is not None:
                group = self._groups[at]
                group.update(
                    (key, value)
                    for key, value in values.items()
                    if key not in group or not _are_equal(group[key], value)
                )


def _is_counter(value: object) -> bool:
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_meta
        return is_plain and value.numel() == 1 and not value.requires_grad
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def _copy_of(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _piece_of(group: Group, places: Sequence[int]) -> Group:
    piece = {k: _copy_of(v) for k, v in group.items()}
    return piece | {key: [group[key][at] for at in places] for key in _MEMBERS if key in group}


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b) or bool(a.isnan().all() and b.isnan().all())
    return a is b or (type(a) is type(b) and bool(a == b))
