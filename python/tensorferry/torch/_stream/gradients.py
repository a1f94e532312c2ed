"""Gradients on disk, which clipping and unscaling neither read nor write.

A gradient's norm is noted as it is written, and a factor is applied as it is next read.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.operators import after_backward, is_in_backward, signature_of
from ..._disk.heap import USUAL_SLACK, HeapTrimmer, bytes_in_heap
from ..._disk.storage import UNIT, DiskStorage, Span, host_bytes, locked
from ..._disk.store import CHUNK_BYTES, StoreBacking, Swap
from ..._disk.tensor import DiskTensor, load, view_of, wrap
from ..._disk.view import View, bytes_of, is_dense, strides_like
from ..._io.window import Window
from ..._types import AnyPath
from .recycling import Recycler

_MOST_BEHIND = 64 << 20
_MOST_IDLE = 64 << 20


class GradientSwap(Swap):
    """What is computed from its tensors is a gradient too, as the sum for a tied weight is."""

    def __init__(self, swap_dir: AnyPath | Iterable[AnyPath], memory_limit: int) -> None:
        super().__init__(swap_dir, memory_limit)
        self.most_behind = min(memory_limit // 8, _MOST_BEHIND)
        self._behind: deque[tuple[_Gradient, int]] = deque()
        self._heap = HeapTrimmer()
        self._heap_at_first = self._activation_bytes = 0
        self.memory = Recycler(min(memory_limit // 2, _MOST_IDLE))

    def allocate(self, nbytes: int) -> DiskStorage:
        return _Gradient(self).allocate(nbytes)

    def spill(self, gradient: Tensor) -> DiskTensor:
        """Nothing may change `gradient` afterwards."""
        storage, strides = self.allocate(gradient.nbytes), strides_like(gradient)
        view = View.over(storage, gradient.dtype, gradient.shape, gradient.device, strides)
        self.overwrite(view, gradient if is_dense(gradient) else gradient.clone())
        return wrap(view)

    def overwrite(self, view: View, values: Tensor) -> None:
        """From a tensor with its strides."""
        norm = torch.linalg.vector_norm(values)
        self._write_behind(view.storage, 0, values)
        _backing_of(view).norm = view.meta.dtype, norm

    def build(
        self, like: Tensor, make_rows: Callable[[int, int], Tensor | None], chunks: int
    ) -> DiskTensor:
        """A contiguous gradient, a few of the store's chunks at a time. None stands for zeros."""
        view = View.over(self.allocate(like.nbytes), like.dtype, like.shape, like.device)
        row_bytes, step = like.nbytes // len(like), chunks * CHUNK_BYTES
        norms = [torch.zeros((), dtype=torch.float64, device=like.device)]
        for start in range(0, like.nbytes, step):
            end = min(start + step, like.nbytes)
            first, skipped = divmod(start, row_bytes)
            if (rows := make_rows(first, -(-end // row_bytes))) is not None:
                memory = bytes_of(rows.to(like.dtype).contiguous())
                values = memory[skipped:][: end - start].view(like.dtype)
                norms.append(self._wide_norm(values))
                self._write_behind(view.storage, start, values)
        _backing_of(view).norm = like.dtype, torch.linalg.vector_norm(torch.stack(norms))
        return wrap(view)

    def _wide_norm(self, values: Tensor) -> Tensor:
        """Not rounded to 16 bits, and with no wider copy of more than a chunk."""
        wide, count = torch.promote_types(values.dtype, torch.float32), CHUNK_BYTES // 4
        pieces: Iterable[Tensor] = torch.split(values, count)
        if values.is_cpu and values.dtype != wide:
            memory = self.memory.empty([count], wide)
            pieces = (memory[: len(each)].copy_(each) for each in pieces)
        norms = torch.stack([torch.linalg.vector_norm(each, dtype=wide) for each in pieces])
        norm: Tensor = torch.linalg.vector_norm(norms.double())
        return norm

    def _write_behind(self, storage: DiskStorage, offset: int, values: Tensor) -> None:
        backing = storage.backing
        assert isinstance(backing, _Gradient)
        if not self._behind and is_in_backward():
            self._heap_at_first = bytes_in_heap()
        backing.write_behind(Span(storage, offset, bytes_of(values).cpu()))
        self._behind.append((backing, values.nbytes))
        if is_in_backward():
            self._wait(self.most_behind, keep=1)
            after_backward(self.finish)
        else:
            self.finish()
        # A trim also gives back the activations' pages, which the next pass has to fault in again.
        self._heap.trim(self.most_behind, max(self._activation_bytes, USUAL_SLACK))

    def finish(self) -> None:
        self._wait(0, keep=0)
        if self._heap_at_first:
            self._activation_bytes, self._heap_at_first = self._heap_at_first - bytes_in_heap(), 0

    def _wait(self, most: int, keep: int) -> None:
        """Until no more bytes than that are on their way, or only the last `keep` writes."""
        while len(behind := list(self._behind)) > keep and sum(size for _, size in behind) > most:
            oldest = self._behind.popleft()[0]
            oldest.finish(leaving=sum(backing is oldest for backing, _ in behind[1:]))


def _backing_of(view: View) -> _Gradient:
    backing = view.storage.backing
    assert isinstance(backing, _Gradient)
    return backing


class _Gradient(StoreBacking):
    """Holds one storage."""

    is_for_one_storage = True

    def __init__(self, swap: GradientSwap) -> None:
        super().__init__(swap, "this gradient", "call zero_grad() and run the step again")
        self._swap = swap
        self._writes: deque[Window] = deque()
        self._factors: tuple[tuple[torch.dtype, Tensor | float], ...] = ()
        self.norm: tuple[torch.dtype, Tensor] | None = None  # With the factors applied.

    def write_behind(self, span: Span) -> None:
        """Of all of it, or of a new one."""
        with self.access.changing(), self.integrity.changing("writing it"):
            self._factors, self.norm = (), None
            self._writes.append(Window(counted=False))
            super().start_writing([span], self._writes[-1])

    def finish(self, leaving: int = 0) -> None:
        """Wait for what is being written behind."""
        if not self._writes:
            return  # With no lock taken, for the sake of a job that reads it.
        with self.access.holding():
            while len(self._writes) > leaving:
                try:
                    self._writes[0].drain()
                except OSError as error:
                    self.integrity.spoil(f"writing it ended with {error}")
                    self._abandon_writes()
                    raise
                self._writes.popleft()

    def allow_unlocked_reads(self) -> bool:
        self.finish()
        return True

    def _abandon_writes(self) -> None:
        while self._writes:
            self._writes[-1].cancel()
            self._writes.pop()

    def read(self, spans: Sequence[Span], window: Window) -> None:
        self.finish()
        super().read(spans, window)
        for span in spans:
            for dtype, factor in self._factors:
                window.then(partial(span.memory.view(dtype).mul_, factor))

    def start_writing(self, spans: Sequence[Span], window: Window) -> None:
        self.finish()
        self.norm = None
        if self._factors and spans:
            self._apply_factors(spans[0].storage)
        super().start_writing(spans, window)

    def _apply_factors(self, storage: DiskStorage) -> None:
        memory = host_bytes(min(storage.nbytes, CHUNK_BYTES))
        with Window(counted=False) as window:
            for start in range(0, storage.nbytes, CHUNK_BYTES):
                spans = [Span(storage, start, memory[: storage.nbytes - start])]
                self.read(spans, window)
                window.drain()
                super().start_writing(spans, window)
                window.drain()
        self._factors = ()

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = signature_of(operator)
        arguments = dict(zip(signature.positional, args, strict=False)) | kwargs
        if signature.name == "amp_foreach_non_finite_check_and_unscale_":
            return _unscale(operator, *arguments.values())
        tensor = arguments.pop("self", None)
        method = _METHODS.get(signature.name)
        if method is None or not isinstance(tensor, DiskTensor):
            return NotImplemented
        view = view_of(tensor)
        if (
            view.storage.backing is not self
            or not view.is_whole()
            or not tensor.is_floating_point()
        ):
            return NotImplemented
        with locked([view.storage], [view.storage] if signature.changed else []):
            return method(self, tensor, arguments)

    def _noted_norm(self, tensor: DiskTensor, arguments: dict[str, Any]) -> Any:
        others = {name: value for name, value in arguments.items() if value not in (None, False)}
        if others not in ({}, {"ord": 2}) or arguments.get("ord") == 0:
            return NotImplemented
        if self.norm is None or self.norm[0] != tensor.dtype:
            return NotImplemented
        self.integrity.check()
        return self.norm[1].to(tensor.dtype, copy=True)

    def _scale(self, tensor: DiskTensor, arguments: dict[str, Any]) -> Any:
        factor = arguments["other"]
        if type(factor) is Tensor and not factor.dim() and factor.is_floating_point():
            factor = factor.to("cpu", copy=True)
        elif not isinstance(factor, int | float):
            return NotImplemented
        if tensor.itemsize > UNIT:  # A span could begin within an item.
            return NotImplemented
        self.integrity.check()
        number, noted = float(factor), self.norm
        if number != 1:
            self._factors += ((tensor.dtype, factor),)
            self.norm = None
            is_exact = math.frexp(number)[0] == 0.5 and tensor.dtype != torch.float16
            if noted and noted[0] == tensor.dtype and is_exact and noted[1].isfinite():
                self.norm = tensor.dtype, noted[1] * number
        return tensor

    def _zero(self, tensor: DiskTensor, arguments: dict[str, Any]) -> Any:
        """Chunks that the store lacks are zeros."""
        storage = view_of(tensor).storage
        with self.integrity.replacing("zeroing it"):
            self._abandon_writes()
            self.release(storage.key, storage.nbytes)
            self._factors = ()
            self.norm = tensor.dtype, torch.zeros((), device=tensor.device)
        return tensor

    def _accumulate(self, tensor: DiskTensor, arguments: dict[str, Any]) -> Any:
        """Whole, since a tensor as large is in memory already."""
        other = arguments["other"]
        if type(other) is not Tensor or other.shape != tensor.shape or other.is_sparse:
            return NotImplemented
        total = load([tensor])[0].add_(other, alpha=arguments.get("alpha", 1))
        self._swap.overwrite(view_of(tensor), total)
        return tensor


_METHODS = {
    "linalg_vector_norm": _Gradient._noted_norm,
    "mul_": _Gradient._scale,
    "zero_": _Gradient._zero,
    "add_": _Gradient._accumulate,
}


def _unscale(operator: Any, gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    """GradScaler's operator, which would take all the gradients at once."""
    norm = torch.linalg.vector_norm
    for gradient in gradients:
        if not isinstance(gradient, DiskTensor):
            operator([gradient], found, factor)
            continue
        # The first is noted, but may overflow where no element has.
        if not (norm(gradient).isfinite() or norm(gradient, math.inf).isfinite()):
            found.fill_(1)
        gradient.mul_(factor.reshape(()))
