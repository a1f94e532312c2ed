"""Copying tensors that C can't address, such as strided ones or a GPU's, a range at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._disk.tensor import DiskTensor, view_of
from ..._disk.view import View, read, write
from ..._io.window import Window


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are one run of host memory."""
    return (
        tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def gather(tensor: Tensor, first: int, flat: Tensor, window: Window | None = None) -> None:
    """Fill `flat` with the tensor's elements from `first` on, in row-major order.

    A DiskTensor must be locked. With a window, its elements come once that is drained.
    """
    if isinstance(tensor, DiskTensor):
        read(_pair_up_views(view_of(tensor), first, flat), window)
        return
    for block, part in _pair_up(tensor, first, flat):
        part.copy_(block)


def scatter(tensor: Tensor, first: int, flat: Tensor, window: Window | None = None) -> None:
    if isinstance(tensor, DiskTensor):
        write(_pair_up_views(view_of(tensor), first, flat), window)
        return
    for block, part in _pair_up(tensor, first, flat):
        block.copy_(part)


def _pair_up_views(view: View, first: int, flat: Tensor) -> list[tuple[View, Tensor]]:
    return [(view.with_meta(block), part) for block, part in _pair_up(view.meta, first, flat)]


def _pair_up(tensor: Tensor, first: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cover a range with a few views. Flattening a strided tensor would copy all of it."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[first : first + len(flat)], flat
        return
    row_size = tensor.numel() // len(tensor)
    while len(flat):
        row, within = divmod(first, row_size)
        if within or len(flat) < row_size:
            count = min(len(flat), row_size - within)
            yield from _pair_up(tensor[row], within, flat[:count])
        else:
            rows = tensor[row : row + len(flat) // row_size]
            count = rows.numel()
            yield rows, flat[:count].view(rows.shape)
        first, flat = first + count, flat[count:]


class Bounce:
    """The hooks of one step. Copies block, on the caller's thread and so on its stream."""

    def __init__(self, elements: int, pairs: dict[int, tuple[Tensor, Tensor]]) -> None:
        """`pairs` has the values and the gradient of each update that needs the hooks."""
        self._pairs = pairs
        pinned = any(values.is_cuda for values, _ in pairs.values())
        shape = (2, elements if pairs else 0)
        self._buffers = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)

    def _window(self, which: int, like: Tensor, count: int) -> Tensor:
        return self._buffers[which].view(like.dtype)[:count]

    def fetch(self, update: int, first: int, count: int) -> tuple[int, int]:
        for which, tensor in enumerate(self._pairs[update]):
            gather(tensor, first, self._window(which, tensor, count))
        return self._buffers[0].data_ptr(), self._buffers[1].data_ptr()

    def commit(self, update: int, first: int, count: int) -> None:
        values, _ = self._pairs[update]
        scatter(values, first, self._window(0, values, count))
