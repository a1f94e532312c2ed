"""Streamed models under torch.distributed."""

from __future__ import annotations

import functools
import zlib
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._disk.tensor import DiskTensor, load, view_of
from .backing import WeightBacking
from .gradients import GradientSwap

_CHUNKS_IN_MESSAGE = 4
_COPYING_WRAPPERS = {"DataParallel", "FullyShardedDataParallel"}

# Each model that averages its own gradients, by itself and by each of its children.
unwrapped: WeakKeyDictionary[nn.Module, tuple[ref[nn.Module], GradientSwap]] = WeakKeyDictionary()


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def averaged(swap: GradientSwap, name: str, gradient: Tensor) -> Tensor | None:
    """The mean of the ranks' gradients for one parameter. None if there is one rank."""
    ranks = count_ranks()
    if ranks == 1:
        return None
    _refuse_if_out_of_step(name, gradient.device)

    def mean(values: Tensor) -> Tensor:
        share = (load([values])[0] if isinstance(values, DiskTensor) else values) / ranks
        share = share if share.is_sparse else share.contiguous()
        dist.all_reduce(share)
        return share

    if isinstance(gradient, DiskTensor) and gradient.dim():
        return swap.build(gradient, lambda at, end: mean(gradient[at:end]), _CHUNKS_IN_MESSAGE)
    return mean(gradient)


def _refuse_if_out_of_step(name: str, device: torch.device) -> None:
    """Two weights of one shape would otherwise be averaged with each other."""
    own = zlib.crc32(name.encode())
    extremes = torch.tensor([own, -own], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum():
        raise RuntimeError(
            f"this rank has a gradient for {name!r}, and another has one for a different "
            "parameter; every rank must use the same parameters in the same order"
        )


@functools.cache
def watch_for_wrappers() -> None:
    """A wrapper tells the module nothing, and only this hook sees it take one."""
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    is_ddp = isinstance(wrapper, nn.parallel.DistributedDataParallel)
    kind = next(
        (k.__name__ for k in type(wrapper).__mro__ if k.__name__ in _COPYING_WRAPPERS), None
    )
    if module is None or not (is_ddp or kind):
        return
    streamed = {
        name: parameter
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if isinstance(parameter, DiskTensor)
        and isinstance(view_of(parameter).storage.backing, WeightBacking)
    }
    if streamed and (kind or any(parameter.requires_grad for parameter in streamed.values())):
        raise TypeError(
            f"{kind or 'DistributedDataParallel'} can't wrap streamed weights"
            f"{'' if kind else ' that are trained'}; use the model as it is, with swap_dir and a "
            "process for each device, and the ranks will average their gradients"
        )
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        wrapper.parameters_to_ignore.update(streamed)  # It would broadcast them, and write them.
        for each in module.modules():
            unwrapped.pop(each, None)
