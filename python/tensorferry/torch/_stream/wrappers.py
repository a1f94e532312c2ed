"""Refusing the wrappers that would copy streamed weights, or take their gradients."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..._compat.modules import FULLY_SHARD_STEP
from ..._disk.tensor import DiskTensor, view_of
from ..._imports import after_import, rebind
from .backing import WeightBacking
from .gradients import GradientSwap
from .ranks import unwrapped

# These would change the model before they register it.
_CLASSES = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
}


def is_streamed(tensor: Tensor) -> bool:
    if not isinstance(tensor, DiskTensor):
        return False
    backing = view_of(tensor).storage.backing
    return isinstance(backing, WeightBacking) or isinstance(backing.scratch, GradientSwap)


@functools.cache
def watch_for_wrappers() -> None:
    """A wrapper tells the module nothing. None of them is imported for this."""
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    after_import(FULLY_SHARD_STEP[0], _guard_fully_shard)
    for module, name in _CLASSES.items():
        after_import(module, partial(_guard_class, module, name))


def _refuse_streamed(wrapper: str, parameters: Iterable[Tensor], which: str = "") -> None:
    if any(map(is_streamed, parameters)):
        raise TypeError(
            f"{wrapper} can't wrap streamed weights{which}; use the model as it is, with swap_dir "
            "and a process for each device, and the ranks will average their gradients"
        )


def _on_wrapping(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is not None and isinstance(wrapper, nn.DataParallel):
        _refuse_streamed("DataParallel", module.parameters())
    if module is not None and isinstance(wrapper, nn.parallel.DistributedDataParallel):
        trained = (each for each in module.parameters() if each.requires_grad)
        _refuse_streamed("DistributedDataParallel", trained, " that are trained")
        named = module.named_parameters(remove_duplicate=False)
        # It would broadcast them, and write them.
        wrapper.parameters_to_ignore.update(name for name, each in named if is_streamed(each))
        for each in module.modules():
            unwrapped.pop(each, None)


def _guard_class(module: str, name: str) -> None:
    kind = getattr(sys.modules[module], name, None)
    if kind is None:
        return
    original = kind.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            if isinstance(each, nn.Module):
                _refuse_streamed(name, each.parameters())
        original(self, *args, **kwargs)

    kind.__init__ = __init__


def _guard_fully_shard() -> None:
    module, name = FULLY_SHARD_STEP
    original = getattr(sys.modules[module], name, None)
    if original is None:
        return

    @functools.wraps(original)
    def step(parameters: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        _refuse_streamed("fully_shard", parameters)
        return original(parameters, *args, **kwargs)

    rebind(original, step)
