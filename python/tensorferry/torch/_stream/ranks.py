"""Streamed models under torch.distributed."""

from __future__ import annotations

import zlib
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._disk.tensor import DiskTensor, load
from ..._disk.view import PIECE_BYTES, bytes_of
from .gradients import GradientSwap

_CHUNKS_IN_MESSAGE = 4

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
        rows = gradient.flatten(0, 1) if gradient.dim() > 2 else gradient  # An expert is too much.
        built = swap.build(rows, lambda at, end: mean(rows[at:end]), _CHUNKS_IN_MESSAGE)
        return built.view(gradient.shape)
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


def take_from_first_rank(model: nn.Module) -> None:
    """Its parameters and buffers, as DistributedDataParallel does. Only what differs is written."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.numel():
            continue
        rows = tensor.detach() if tensor.dim() else tensor.detach()[None]
        for piece in torch.split(rows, max(PIECE_BYTES * len(rows) // rows.nbytes, 1)):
            own = (load([piece])[0] if isinstance(piece, DiskTensor) else piece).contiguous()
            first = own.clone()
            dist.broadcast(bytes_of(first), 0)
            if not torch.equal(bytes_of(first), bytes_of(own)):
                piece.copy_(first)
