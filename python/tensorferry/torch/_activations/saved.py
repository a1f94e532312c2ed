"""What autograd holds in place of a saved tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._compat.autograd import version_of
from ..._compat.tensors import with_lazy_signs
from .pool import Pool

# Below this, a transfer and its bookkeeping cost more than the memory is worth.
SMALLEST_OFFLOADED = 64 << 10


def can_offload(tensor: Tensor) -> bool:
    """Parameters are subclasses, and autograd itself keeps any other leaf that needs a gradient."""
    return (
        type(tensor) is Tensor
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_leaf and tensor.requires_grad)
        and tensor.data_ptr() != 0
        and tensor.untyped_storage().nbytes() >= SMALLEST_OFFLOADED
    )


def _check_unchanged(tensor: Tensor, version: int, shape: object = None) -> None:
    """Under hooks, autograd leaves this to them. Programs look for the message's first words."""
    if version_of(tensor) != version:
        of_shape = "" if tensor.is_nested else f" of shape {list(shape or tensor.shape)}"  # type: ignore[call-overload]
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor{of_shape} is at version {version_of(tensor)}; "
            f"expected version {version} instead. To see where it was saved, use "
            "torch.autograd.set_detect_anomaly(True)"
        )


class Kept:
    """A tensor that stays where it is."""

    __slots__ = ("_saved_at", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        # An output would refer to the node that holds it, and neither would ever be freed.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._saved_at = version_of(tensor)

    def unpack(self) -> Tensor:
        _check_unchanged(self._tensor, self._saved_at)
        return self._tensor


class Offloaded:
    """A tensor whose storage may go to disk. It comes back as the same view of the same bytes."""

    __slots__ = ("_hollow", "_pool", "_saved_at", "_storage_bytes", "_use", "_view")

    def __init__(self, tensor: Tensor, pool: Pool) -> None:
        # This shares the tensor's version counter, but not its memory.
        self._hollow = tensor.detach()
        self._hollow.data = with_lazy_signs(tensor.new_empty(0), tensor)
        self._saved_at = version_of(tensor)
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        storage = tensor.untyped_storage()
        self._storage_bytes = storage.nbytes()
        self._pool, self._use = pool, pool.save(storage)

    def unpack(self) -> Tensor:
        _check_unchanged(self._hollow, self._saved_at, self._view[1])
        storage = self._pool.fetch(self._use)
        if storage.nbytes() < self._storage_bytes:  # set_() would grow it, with arbitrary bytes.
            raise RuntimeError("a tensor's storage was freed or shrunk after autograd saved it")
        tensor = self._hollow.detach()
        tensor.data = with_lazy_signs(tensor.new_empty(0).set_(storage, *self._view), tensor)
        return tensor
