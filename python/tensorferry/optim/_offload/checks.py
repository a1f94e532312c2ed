"""Which optimizers can be offloaded, and what state they will keep."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.optim import step_pre_hooks

Group = dict[str, Any]

MEMBERS = ("params", "param_names")
_ACROSS = "its update of one parameter depends on all the others"
_WRAPS = "it runs another optimizer itself"
_REFUSED = {
    "LBFGS": _ACROSS,
    "FusedLAMB": _ACROSS,
    "FusedMixedPrecisionLamb": _ACROSS,
    "AdaGC": _ACROSS,
    "Adai": _ACROSS,
    "LoRARite": "it updates its parameters in pairs",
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
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise refusal(optimizer, _WRAPS)
    if any(isinstance(hook, Barrier) for hook in step_pre_hooks(optimizer)):
        raise refusal(optimizer, "its state is on disk already")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise refusal(optimizer, "its step() needs a closure or other arguments") from None
    for group in optimizer.param_groups:
        check_group(optimizer, group)
    check_state_keys(optimizer, optimizer.state)


def check_group(optimizer: Optimizer, group: Group) -> None:
    if group.get("differentiable"):
        raise refusal(optimizer, "with differentiable=True, autograd needs its state in memory")


def check_state_keys(optimizer: Optimizer, state: Mapping[Any, Any]) -> None:
    for key in state:
        if not isinstance(key, Tensor):
            raise refusal(optimizer, f"its state[{key!r}] belongs to no one parameter")


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def probe_state(optimizer: Optimizer, group: Group) -> dict[str, bool]:
    """The tensors that one of torch's own optimizers will keep for each parameter of a group.

    True for those with the parameter's shape. Of any other optimizer, nothing is assumed.
    """
    kind: Any = type(optimizer)
    if not is_torchs_own(optimizer):
        return {}
    param = torch.ones(2, 3, dtype=torch.float32, device="cpu")
    param.grad = param.to_sparse() if kind is torch.optim.SparseAdam else param.clone()
    options = {key: value for key, value in group.items() if key not in MEMBERS}
    options |= {"params": [param], "fused": None, "foreach": False, "capturable": False}
    try:
        trial = kind([options])
        trial.step()
    except (RuntimeError, TypeError, ValueError, KeyError):
        return {}
    return {key: t.shape == param.shape for key, t in trial.state[param].items() if _is_array(t)}


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class Barrier:
    """A hook that keeps an offloaded optimizer from being used behind its wrapper's back."""

    is_lifted = False

    def __call__(self, optimizer: Optimizer, *arguments: object) -> None:
        if not self.is_lifted:
            raise RuntimeError(
                f"this {type(optimizer).__name__} has its state on disk; "
                "use the optimizer that offload() returned"
            )
