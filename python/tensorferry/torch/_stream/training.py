"""What becomes of a streamed parameter's gradient."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from ..._disk.store import stored_size
from ..._disk.tensor import DiskTensor
from . import large
from .gradients import GradientSwap
from .places import Places
from .ranks import averaged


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
        raise OSError(error.errno, f"{error.strerror}: {problem}", swap.folders[0]) from None


def watch_gradient(parameter: Tensor, name: str, swap: GradientSwap | None) -> None:
    """The hooks are there for a frozen one too, which may be thawed."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    is_on_disk, was_trained = isinstance(parameter, DiskTensor), parameter.requires_grad
    hooks = parameter.requires_grad_()
    if swap:
        hooks.register_hook(partial(averaged, swap, name))  # type: ignore[no-untyped-call]
    if swap and is_on_disk:
        hooks.register_post_accumulate_grad_hook(partial(_spill, swap))  # type: ignore[no-untyped-call]
        if parameter.dim() == 2 and parameter.nbytes > min(large.LARGEST_WHOLE, swap.memory_limit):
            parameter.__class__ = large.LargeParameter
    elif is_on_disk:
        hooks.register_hook(partial(_refuse, name))  # type: ignore[no-untyped-call]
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
