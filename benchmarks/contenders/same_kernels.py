"""Give a peer the backward kernels of a streamed model, so that a race compares I/O alone."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from tensorferry.torch._stream.widening import is_worth_widening, times_weight, weight_gradient


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        result = weight.new_empty(weight.shape)
        return times_weight(gradient, weight), weight_gradient(gradient, rows, result)


def _forward(layer: Linear, inputs: Tensor) -> Tensor:
    rows: Tensor = _Linear.apply(inputs.flatten(end_dim=-2), layer.weight)
    return rows.view(*inputs.shape[:-1], -1)


def widen_backward(model: torch.nn.Module) -> None:
    """In the layers where a streamed model would. A Llama's have no bias."""
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.bias is None and is_worth_widening(layer.weight):
            vars(layer)["forward"] = functools.partial(_forward, layer)
