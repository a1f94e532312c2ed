"""Backward's matrix products in 16 bits, on a processor that has no instructions for them.

torch has a quick kernel there only for forward's layout, and is over ten times slower in
backward's. These sum in float32 and round once, as torch does, but in another order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._compat.operators import cpu_multiplies

_SMALLEST = 1 << 20
_BLOCK_ITEMS = 512 << 10  # Widened, a block stays in the cache.
_FEWEST_ROWS = 64


def is_worth_widening(weight: Tensor, cast_to: torch.dtype | None = None) -> bool:
    dtype = cast_to or weight.dtype
    is_narrow = dtype in (torch.bfloat16, torch.float16)
    is_large = weight.dim() == 2 and weight.numel() * dtype.itemsize >= _SMALLEST
    return is_narrow and is_large and weight.is_cpu and not cpu_multiplies(dtype)


def _rows_in_block(width: int) -> int:
    return max(_BLOCK_ITEMS // width, _FEWEST_ROWS)


def times_weight(gradient: Tensor, weight: Tensor) -> Tensor:
    """gradient @ weight"""
    step, width = _rows_in_block(weight.shape[1]), weight.shape[1]
    total = gradient.new_zeros(len(gradient), width, dtype=torch.float32)
    block = total.new_empty(step, width)
    for start in range(0, len(weight), step):
        rows = weight[start : start + step]
        total.addmm_(gradient[:, start : start + step].float(), block[: len(rows)].copy_(rows))
    return total.to(weight.dtype)


def weight_gradient(gradient: Tensor, inputs: Tensor, result: Tensor) -> Tensor:
    """result[:] = gradient.T @ inputs"""
    step, wide = _rows_in_block(inputs.shape[1]), inputs.float()
    block = wide.new_empty(step, inputs.shape[1])
    for start in range(0, len(result), step):
        columns = gradient[:, start : start + step].T.float()
        result[start : start + step] = torch.mm(columns, wide, out=block[: len(columns)])
    return result
