"""Tensors that autograd saves, kept on disk between the forward and the backward pass.

`saved` stands for one tensor and `block` for one storage. `pool` decides which are in memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Self

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._compat.compiler import never_compiled
from ..._disk.store import Swap
from .pool import Pool
from .saved import Kept, Offloaded, can_offload

if TYPE_CHECKING:
    from ..._native import _Path


class offload_activations:
    """Within `with`, what autograd saves for the backward pass goes to `swap_dir`.

    At most `memory_limit` of it stays in memory, and the gradients are the same to the bit.
    The backward pass may run inside the block or after it. Enter one object for every step.
    """

    __module__ = "tensorferry.torch"

    def __init__(self, swap_dir: _Path | Iterable[_Path], memory_limit: int | str = "256M") -> None:
        self._pool = Pool(Swap(swap_dir, memory_limit))
        self._hooks = saved_tensors_hooks(partial(_pack, self._pool), _unpack)

    def __enter__(self) -> Self:
        self._hooks.__enter__()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._hooks.__exit__()
        if kind is None:
            self._pool.end_forward()


@never_compiled
def _pack(pool: Pool, tensor: Tensor) -> Kept | Offloaded:
    return Offloaded(tensor, pool) if can_offload(tensor) else Kept(tensor)


@never_compiled
def _unpack(saved: Kept | Offloaded) -> Tensor:
    return saved.unpack()
