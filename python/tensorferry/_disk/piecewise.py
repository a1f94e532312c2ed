"""Operations that need only a piece of each tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._io.strides import Index, cut, dense_strides
from . import view as views
from .heap import HeapTrimmer
from .storage import editing, host_bytes
from .view import Operand, View, aligned, memory_order, meta_of, read, write

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}


def _pieces(
    operands: Sequence[Operand], itemsize: int, unread: Operand | None = None
) -> Iterator[tuple[Index, list[Tensor]]]:
    """Matching blocks of operands of one shape. Every block of a view uses the same memory."""
    on_disk = [each for each in operands if isinstance(each, View)]
    most = views.PIECE_BYTES // max(itemsize, *(each.meta.itemsize for each in on_disk))
    buffers = {
        each: host_bytes(most * each.meta.itemsize).view(each.meta.dtype).to(each.device)
        for each in on_disk
    }
    heap, in_use = HeapTrimmer(), sum(buffer.nbytes for buffer in buffers.values())
    for index in cut(on_disk[0].meta.shape, most):
        shape = on_disk[0].meta[index].shape
        blocks = {each: buffer[: shape.numel()].view(shape) for each, buffer in buffers.items()}
        read((each[index], block) for each, block in blocks.items() if each is not unread)
        yield index, [blocks[each] if isinstance(each, View) else each[index] for each in operands]
        heap.trim(in_use)
    heap.trim(in_use, slack=0)  # The next operation would take what is left for its baseline.


def elementwise(
    function: Callable[[list[Tensor]], Tensor],
    operands: Sequence[Operand],
    *,
    changed: int | None,
    overwrites: bool,
    order: Sequence[int] | None,
) -> Operand:
    """Apply a function to operands of one shape, and give the one that it changes, or its result.

    A new result has its dimensions in `order`. It is on disk, unless a plain operand is as large.
    """
    # With no elements, which shows a mistake before anything is written.
    trial = function(
        [torch.empty(0, dtype=meta_of(each).dtype, device=each.device) for each in operands]
    )
    if changed is not None:
        result = operands[changed]
        order, every = memory_order(meta_of(result)), [*operands]
    else:
        result = _empty_result(operands, trial, order)
        order, every = memory_order(meta_of(result)), [*operands, result]
    every = aligned(every, order)
    inputs, target = every[: len(operands)], every[-1 if changed is None else changed]
    with editing([target.storage] if isinstance(target, View) else []):
        for index, blocks in _pieces(inputs, trial.itemsize, target if overwrites else None):
            values = function(blocks)
            if isinstance(target, View):
                write([(target[index], values)])
            elif changed is None:
                target[index].copy_(values)
            del values
    return result


def _empty_result(
    operands: Sequence[Operand], like: Tensor, order: Sequence[int] | None
) -> Operand:
    metas = [meta_of(each) for each in operands]
    shape = metas[0].shape
    if order is None:
        order = next((memory_order(meta) for meta in metas if all(meta.stride())), None)
    strides = dense_strides(shape, order)
    if any(isinstance(each, Tensor) and all(each.stride()) for each in operands):
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    scratch = next(each for each in operands if isinstance(each, View)).storage.backing.scratch
    storage = scratch.allocate(shape.numel() * like.itemsize)
    return View.over(storage, like.dtype, shape, like.device, strides)


def _partials(function: Callable[..., Any], *operands: Operand) -> list[Any]:
    operands = tuple(aligned(operands, memory_order(meta_of(operands[0]))))
    return [function(*blocks) for _, blocks in _pieces(operands, 1)]


def reduce(name: str, view: View, dtype: torch.dtype | None = None, ord: float = 2) -> Tensor:
    """Reduce all of a view to one value, as torch's function of that name does."""
    if name not in ("sum", "mean", "linalg_vector_norm"):
        function = getattr(torch, name)
        combine = torch.sum if name == "count_nonzero" else function
        return combine(torch.stack(_partials(function, view)))

    one = torch.ones(1, dtype=view.meta.dtype, device=view.device)
    wide = dtype or _WIDER.get(one.dtype)  # Partial results are not rounded to 16 bits.
    wide = wide and _WIDER.get(wide, wide)
    if name == "linalg_vector_norm":
        like = torch.linalg.vector_norm(one, ord, dtype=dtype)
        norms = torch.stack(_partials(lambda x: torch.linalg.vector_norm(x, ord, dtype=wide), view))
        total: Tensor = torch.linalg.vector_norm(norms, ord or 1)
    else:
        like = getattr(torch, name)(one, dtype=dtype)
        total = torch.stack(_partials(lambda x: x.sum(dtype=wide), view)).sum()
        if name == "mean":
            total /= view.meta.numel()
    return total.to(like.dtype)


def equal(first: Operand, second: Operand) -> bool:
    return meta_of(first).shape == meta_of(second).shape and all(
        _partials(torch.equal, first, second)
    )
