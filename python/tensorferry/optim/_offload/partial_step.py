"""Making a torch optimizer step some of its parameters at a time."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._native import Guard
from .checks import MEMBERS, Barrier, Group, check_state_keys, is_torchs_own, refusal


class Wrapped:
    """The only user of an optimizer's step, state_dict and load_state_dict."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._barrier = Barrier()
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
    """One step, or one call of another method that goes over the parameters, taken in batches.

    Some optimizers count their steps in a group or an attribute. So every batch starts from the
    same values there, and must end with the same ones too.
    """

    def __init__(
        self, wrapped: Wrapped, groups: list[Group], method: Callable[[], object] | None = None
    ) -> None:
        self._wrapped = wrapped
        self._groups = groups
        self._method = method or wrapped.optimizer.step
        self._switches_mode = method is not None
        self._attributes = dict(vars(wrapped.optimizer))
        self._counters = self._numbers()
        self._outcomes: dict[int | None, Group] = {}  # By group; None for the attributes.
        self._idle_outcomes: dict[int | None, Group] = {}  # Of groups, when they were shown empty.

    def _numbers(self) -> dict[str, Any]:
        return {
            name: _copy_of(value)
            for name, value in vars(self._wrapped.optimizer).items()
            if _is_counter(value) or (self._switches_mode and isinstance(value, bool))
        }

    def _rewind(self) -> None:
        attributes = vars(self._wrapped.optimizer)
        for name in self._numbers().keys() | self._counters.keys():
            if name not in self._attributes:
                del attributes[name]
                continue
            value = attributes[name] = self._attributes[name]
            # In place, since others may hold the same tensor.
            if name in self._counters and not _are_equal(value, self._counters[name]):
                value.copy_(self._counters[name])

    def take(
        self,
        members: Mapping[int, Sequence[int]],
        state: dict[Tensor, Any],
        copies: Mapping[Tensor, Tensor],
    ) -> dict[Tensor, Any]:
        """Step the parameters at these places in these groups, and give their new state.

        The optimizer is shown a parameter's copy in its place, if it has one.
        """
        # torch's own never look from one group to another, so they are spared the empty ones.
        shown = members if is_torchs_own(self._wrapped.optimizer) else range(len(self._groups))
        subgroups = {at: _subgroup(self._groups[at], members.get(at, ())) for at in shown}
        for subgroup in subgroups.values():
            subgroup["params"] = [copies.get(param, param) for param in subgroup["params"]]
        state = {copies.get(param, param): each for param, each in state.items()}
        originals = {copy: param for param, copy in copies.items()}
        optimizer = self._wrapped.optimizer
        with self._wrapped.lent(list(subgroups.values()), state):
            self._rewind()
            self._method()
            check_state_keys(optimizer, optimizer.state)
            self._compare(None, self._numbers())
            for at, subgroup in subgroups.items():
                options = {k: v for k, v in subgroup.items() if k not in MEMBERS}
                if at in members:
                    self._compare(at, options)
                else:
                    self._idle_outcomes[at] = options
            return {originals.get(param, param): each for param, each in optimizer.state.items()}

    def _compare(self, at: int | None, values: Group) -> None:
        first = self._outcomes.setdefault(at, values)
        for key in first.keys() | values.keys():
            if not _are_equal(first.get(key), values.get(key)):
                raise refusal(self._wrapped.optimizer, f"its {key!r} depends on all parameters")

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


def _subgroup(group: Group, places: Sequence[int]) -> Group:
    subgroup = {k: _copy_of(v) for k, v in group.items()}
    return subgroup | {key: [group[key][at] for at in places] for key in MEMBERS if key in group}


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b) or bool(a.isnan().all() and b.isnan().all())
    return a is b or (type(a) is type(b) and bool(a == b))
