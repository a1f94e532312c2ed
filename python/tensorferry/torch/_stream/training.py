"""What becomes of a streamed parameter's gradient."""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from ..._disk.storage import Scratch
from ..._disk.store import stored_size
from ..._disk.tensor import DiskTensor, view_of
from . import large
from .gradients import GradientSwap
from .memory import MemoryScratch
from .places import Places
from .ranks import averaged, count_ranks, take_from_first_rank, unwrapped
from .widening import is_worth_widening

# By a parameter's id, the hook that averages its gradient. That goes when the parameter does.
_averaging: WeakValueDictionary[int, Callable[[Tensor], object]] = WeakValueDictionary()


def reserve(swap: GradientSwap, sizes: Sequence[int]) -> Places:
    """Room for trained weights of these sizes, and for their gradients."""
    needed = sum(map(stored_size, sizes))
    try:
        swap.reserve_more(needed)
        return Places(swap.folders, sizes)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        problem = f"the weights and gradients need {2 * needed:,} bytes in swap_dir"
        raise OSError(error.errno, f"{problem} ({error.strerror})", swap.folders[0]) from None


def watch_gradient(parameter: Tensor, name: str, swap: GradientSwap | None) -> None:
    is_on_disk = isinstance(parameter, DiskTensor)
    if swap:
        _average(parameter, name, swap)
    if swap and is_on_disk:
        _add_hook(parameter, Tensor.register_post_accumulate_grad_hook, partial(_spill, swap))
        if large.is_large(parameter, swap) or is_worth_widening(parameter):
            parameter.__class__ = large.LargeParameter
    elif is_on_disk:
        _add_hook(parameter, Tensor.register_hook, partial(_refuse, name))


def _average(parameter: Tensor, name: str, swap: GradientSwap) -> None:
    hook = _averaging[id(parameter)] = partial(averaged, swap, name)
    _add_hook(parameter, Tensor.register_hook, hook)


def watch_for_new_parameters(model: nn.Module, swap: GradientSwap) -> None:
    """Such as an adapter's. PEFT calls the model's forward() itself, so its children watch too."""
    for each in (model, *model.children()):
        unwrapped[each] = ref(model), swap
        each.register_forward_pre_hook(_average_new_parameters)


def swap_if_trained(model: nn.Module) -> GradientSwap | None:
    """Where the gradients go, if any of its streamed weights has them."""
    swaps = (
        view_of(each).storage.backing.scratch
        for each in model.parameters()
        if isinstance(each, DiskTensor) and each.requires_grad
    )
    return next((each for each in swaps if isinstance(each, GradientSwap)), None)


def replicate(model: nn.Module, swap: GradientSwap) -> None:
    """In place of DistributedDataParallel. `model` may hold the streamed one, and more besides."""
    take_from_first_rank(model)
    if model not in unwrapped:
        watch_for_new_parameters(model, swap)


def _average_new_parameters(module: nn.Module, inputs: object) -> None:
    if count_ranks() == 1 or not torch.is_grad_enabled() or module not in unwrapped:
        return
    reference, swap = unwrapped[module]
    model = reference()
    for name, parameter in (module if model is None else model).named_parameters():
        if parameter.requires_grad and id(parameter) not in _averaging:
            _average(parameter, name, swap)


def watch_copy(parameter: Tensor, name: str, scratch: Scratch) -> None:
    """PEFT trains copies of a few layers, so with no swap_dir theirs may fill the limit again."""
    if isinstance(scratch, GradientSwap):
        watch_gradient(parameter, name, scratch)
    elif isinstance(scratch, MemoryScratch):
        sizes = scratch.gradient_sizes

        def count(gradient: Tensor) -> None:
            sizes[count] = gradient.nbytes
            if sum(sizes.values()) > scratch.memory_limit:
                del sizes[count]
                _refuse(name, gradient)

        _add_hook(parameter, Tensor.register_hook, count)


def _add_hook(parameter: Tensor, register: Callable[..., object], hook: object) -> None:
    """To a frozen one too, which may be thawed."""
    if parameter.is_floating_point() or parameter.is_complex():
        was_trained = parameter.requires_grad
        register(parameter.requires_grad_(), hook)
        parameter.requires_grad_(was_trained)


def _spill(swap: GradientSwap, parameter: Tensor) -> None:
    """One that is sparse is small, and one that has a graph of its own can't leave it."""
    gradient = parameter.grad
    if type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.requires_grad:
        parameter.grad = swap.spill(gradient)


def _refuse(name: str, gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name!r} is streamed, and has nowhere to keep a gradient; pass swap_dir to train it, "
        "or freeze it with requires_grad_(False)"
    )
