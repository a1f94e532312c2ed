"""Gradients of large weights, made a piece at a time, in reused memory, or in float32.

torch makes a gradient whole, with an operator in which the weight has no part. So for these the
layer's function is replaced, above autograd. Unusual uses are left to torch.

Each replacement saves what torch does, in torch's order. __torch_function__ can be off for just
one of a checkpointed pass and its repetition, and then the one uses the other's tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._compat.operators import (
    GROUPED_MM,
    is_batched,
    is_checkpointing_selectively,
    is_transforming,
    will_run,
)
from ..._compat.tensors import without_torch_function
from ..._disk.operations import SMALLEST_PIECEWISE
from ..._disk.tensor import DiskTensor, view_of
from .gradients import GradientSwap
from .widening import is_worth_widening, weight_gradient

_LARGEST_WHOLE = 32 << 20
_SMALLEST_RECYCLED = 1 << 20
_CHUNKS_IN_PRODUCT = 4


def is_large(weight: Tensor, swap: GradientSwap) -> bool:
    most = min(_LARGEST_WHOLE, max(swap.memory_limit, SMALLEST_PIECEWISE))
    return weight.dim() in (2, 3) and weight.nbytes > most


class LargeParameter(DiskTensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        # Another class would decline to work beside this one, which it does not know.
        if others := [each for each in types if each not in (Tensor, LargeParameter, _Transposed)]:
            return _leave_to(others, func, args, kwargs or {})
        with without_torch_function():
            own = _FUNCTIONS.get(func)
            result = own(*args, **(kwargs or {})) if own and _is_plain_autograd() else None
            result = func(*args, **(kwargs or {})) if result is None else result
            if func is Tensor.detach:  # nn.Parameter() requires the same type.
                result.__class__ = cls
            return result


def _is_plain_autograd() -> bool:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return not (is_transforming() or is_checkpointing_selectively())


def _leave_to(kinds: list[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    results = (kind.__torch_function__(func, tuple(kinds), args, kwargs) for kind in kinds)
    return next((each for each in results if each is not NotImplemented), NotImplemented)


def recycle_gradients(model: nn.Module) -> None:
    """Those of its linear layers, to each of which malloc would give new pages.

    Not within an encoder layer, whose fused kernel refuses a weight with a __torch_function__.
    """
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    for layer in set(model.modules()).difference(*(each.modules() for each in encoders)):
        weight = getattr(layer, "weight", None) if type(layer) is nn.Linear else None
        if type(weight) is DiskTensor and weight.is_cpu and weight.nbytes >= _SMALLEST_RECYCLED:
            weight.__class__ = LargeParameter


def _swap_for(weight: Tensor | None) -> GradientSwap | None:
    if not (isinstance(weight, LargeParameter) and weight.requires_grad and weight.is_contiguous()):
        return None
    swap = view_of(weight).storage.backing.scratch
    return swap if isinstance(swap, GradientSwap) else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    swap = _swap_for(weight)
    if swap is None or input.is_nested or input.layout is not torch.strided or not input.dim():
        return None
    if not input.is_floating_point() or (bias is not None and bias.stride() != (1,)):
        return None
    may_differ = is_large(weight, swap) or is_worth_widening(weight)
    if not (may_differ or _keeps_the_bits(input, weight, bias)):
        return None
    cast, dtype = weight, _autocast_dtype(input)
    if dtype and torch.float64 not in (input.dtype, weight.dtype):
        input, cast = input.to(dtype), weight.to(dtype)  # Here, so that autograd knows of it.
    is_addmm = bias is not None and (input.dim() == 2 or input.is_contiguous())
    rows, shape = input.reshape(-1, input.shape[-1]), input.shape[:-1]
    result: Tensor = _Linear.apply(rows, cast.t(), weight, bias, swap, shape, is_addmm)
    return result


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _keeps_the_bits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether torch too would make one product of rows, with no cast, in each direction."""
    dtype = _autocast_dtype(input) or weight.dtype
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not all(each.dtype == dtype and each.is_contiguous() for each in tensors):
        return False
    has_rows = type(input) is Tensor and input.dim() > 1 and input.stride(-2) > 1
    return has_rows and (bias is None or len(bias) == len(weight))


def _needs_plain_operators(gradient: Tensor) -> bool:
    """Autograd and batching can't follow a result into memory of ours, or to disk."""
    return torch.is_grad_enabled() or is_batched(gradient)


def _wants_weight(ctx: Any) -> bool:
    """The second input is a view of it."""
    return will_run(ctx.next_functions[1][0])


def _outer(left: Tensor, right: Tensor, swap: GradientSwap, widens: bool) -> Tensor:
    """Rows of a matrix's gradient."""
    # torch's own allocator reuses a GPU's memory, and autocast passes over a product with `out`.
    if not right.is_cpu or _autocast_dtype(right) not in (None, right.dtype):
        return left.T @ right
    result = swap.memory.empty((left.shape[1], right.shape[1]), right.dtype)
    if widens:
        return weight_gradient(left, right, result)
    return torch.mm(left.T, right, out=result)


class _Linear(torch.autograd.Function):
    """`matrix` is the weight, transposed and cast. The gradient goes straight to `weight`."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        matrix: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        swap: GradientSwap,
        shape: torch.Size,
        is_addmm: bool,
    ) -> Tensor:
        ctx.weight, ctx.swap, ctx.is_addmm = weight, swap, is_addmm
        saved = rows, matrix if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(*(saved if is_addmm else reversed(saved)))
        ctx.set_materialize_grads(False)
        result = functional.linear(rows, matrix.t(), bias)
        return result.view(*shape, len(weight)).detach()  # A view loses hooks when it is changed.

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        rows, matrix = ctx.saved_tensors if ctx.is_addmm else reversed(ctx.saved_tensors)
        for_rows, _, _, for_bias, *_ = ctx.needs_input_grad
        weight = ctx.weight
        gradient = gradient.reshape(len(rows), len(weight))
        widens = is_worth_widening(weight, gradient.dtype)

        def piece(first: int, end: int) -> Any:
            return _outer(gradient[:, first:end], rows, ctx.swap, widens)

        def whole() -> Any:
            if _needs_plain_operators(gradient):
                return gradient.T @ rows
            if is_large(weight, ctx.swap):
                return ctx.swap.build(weight, piece, _CHUNKS_IN_PRODUCT)
            return piece(0, len(weight))

        return (
            gradient @ matrix.t() if for_rows else None,
            None,
            whole() if _wants_weight(ctx) else None,
            gradient.sum(0) if for_bias else None,
            *(None,) * 3,
        )


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    swap = _swap_for(weight)
    if swap is None or any(
        options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse")
    ):
        return None
    if not is_large(weight, swap):
        return None
    padding = -1 if padding_idx is None else range(len(weight))[padding_idx]
    return _Embedding.apply(input, weight, padding, swap)


class _Embedding(torch.autograd.Function):
    """Pieces in which no row was used are not written."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int, swap: Any) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding, ctx.swap = weight, padding, swap
        ctx.set_materialize_grads(False)
        return functional.embedding(ids, weight).detach()  # As above.

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        ids, gradient = ctx.saved_tensors[0].reshape(-1), gradient.reshape(-1, gradient.shape[-1])
        backward = torch.ops.aten.embedding_dense_backward
        if _needs_plain_operators(gradient):
            return None, backward(gradient, ids, len(ctx.weight), ctx.padding, False), None, None

        def piece(first: int, end: int) -> Any:
            used = (ids >= first) & (ids < end) & (ids != ctx.padding)
            if not used.any():
                return None
            return backward(gradient[used], ids[used] - first, end - first, -1, False)

        return None, ctx.swap.build(ctx.weight, piece, 1), None, None


class _Transposed(LargeParameter):
    """A stack with each expert transposed, which is how a grouped product is usually given it."""

    stack: Tensor | None = None  # Once it is detached.


def _transpose(stack: Tensor, *dims: object, **named: object) -> Tensor | None:
    if stack.dim() != 3 or dims not in ((1, 2), (2, 1), (-2, -1), (-1, -2)) or not _swap_for(stack):
        return None
    result: Any = stack.transpose(1, 2)
    result.__class__, result.stack = _Transposed, stack
    return cast(Tensor, result)


def _grouped(input: Tensor, mat2: Tensor, offs: Any = None, *rest: Any, **options: Any) -> Any:
    stack: Any = mat2.stack if isinstance(mat2, _Transposed) else mat2
    swap = _swap_for(stack)
    if swap is None or offs is None or (input.dim(), stack.dim()) != (2, 3):
        return None
    if any(each is not None for each in (*rest, *options.values())):
        return None
    matrices = stack.view_as(stack) if stack is mat2 else mat2
    return _Grouped.apply(input, matrices, stack.detach(), offs, stack is not mat2, swap)


class _Grouped(torch.autograd.Function):
    """Rows that are sorted by expert, times a stack. Pieces of unused experts are not written."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, stack: Tensor, *others: Any) -> Any:
        ends, ctx.is_transposed, ctx.swap = others
        ctx.stack = stack
        ctx.save_for_backward(matrices if ctx.needs_input_grad[0] else None, ends, rows)
        ctx.set_materialize_grads(False)
        return GROUPED_MM(rows, matrices, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        (matrices, ends, rows), stack = ctx.saved_tensors, ctx.stack
        gradient, height = gradient.contiguous(), stack.shape[1]
        widens = is_worth_widening(stack[0])
        left, right = (gradient, rows) if ctx.is_transposed else (rows, gradient)
        groups = [slice(*each) for each in pairwise([0, *ends.tolist()])]

        def piece(first: int, end: int) -> Any:
            tops = range(first - first % height, end, height)
            used = [(groups[top // height], max(first - top, 0), end - top) for top in tops]
            if all(group.start == group.stop for group, _, _ in used):
                return None
            return torch.cat([_outer(left[g, a:b], right[g], ctx.swap, widens) for g, a, b in used])

        def whole() -> Tensor:
            if _needs_plain_operators(gradient):
                result = torch.stack([left[group].T @ right[group] for group in groups])
            else:
                result = ctx.swap.build(stack.flatten(0, 1), piece, 1).view(stack.shape)
            return result.mT if ctx.is_transposed else result

        # Autocast passes over a grouped product, but not over the plain ones that stand for it.
        with torch.autocast(gradient.device.type, enabled=False):
            return (
                GROUPED_MM(gradient, matrices.mT, ends) if ctx.needs_input_grad[0] else None,
                whole() if _wants_weight(ctx) else None,
                *(None,) * 4,
            )


_FUNCTIONS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.transpose: _transpose,
    GROUPED_MM: _grouped,
}
