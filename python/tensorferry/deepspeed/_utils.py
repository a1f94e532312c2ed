"""What DeepSpeed's UtilsBuilder loads."""

from collections.abc import Sequence

import torch
from torch import Tensor


def cast_to_byte_tensor(src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """A flat uint8 view of a tensor, or a list of them. A strided tensor is copied."""
    if isinstance(src_tensor, Tensor):
        return flat_bytes(src_tensor)
    return [flat_bytes(tensor) for tensor in src_tensor]


def flat_bytes(tensor: Tensor) -> Tensor:
    dense = require_tensor(tensor).detach().resolve_conj().resolve_neg().contiguous()
    # Even a contiguous tensor may have odd strides, in dimensions of length one.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def require_tensor(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a torch tensor, not {type(value).__name__}")
    return value
