"""Weights and gradients that are on disk: read ahead of the step, and written behind it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..._disk.storage import host_bytes
from ..._io.window import Window
from .bounce import Bounce, gather, scatter

# FERRY_ADAMW_FETCH_BOUNDARY, which no fetch crosses. It is a whole number of a store's values.
SPAN_ELEMENTS = 1 << 21
_FEWEST_SPANS, _MOST_SPANS = 3, 16


@dataclass(eq=False)
class _Span:
    """A run of one parameter's weights, and of its gradient."""

    first: int
    values: Tensor
    gradient: Tensor
    buffer: Tensor
    has_arrived: bool = False


class Buffers:
    """Kept from step to step, because touching new memory is slow."""

    def __init__(self, memory_limit: int) -> None:
        self._memory_limit = memory_limit
        self._kept: list[Tensor] = []

    def of_size(self, nbytes: int) -> list[Tensor]:
        if not self._kept or len(self._kept[0]) != nbytes:
            count = min(max(self._memory_limit // nbytes, _FEWEST_SPANS), _MOST_SPANS)
            self._kept = []
            with torch.inference_mode(False):
                self._kept = [host_bytes(nbytes) for _ in range(count)]
        return self._kept


class Prefetch:
    """The hooks of one step. The caller locks the tensors, and drains `writes` at the end."""

    def __init__(
        self,
        pairs: Mapping[int, tuple[Tensor, Tensor]],
        others: Bounce,
        buffers: Buffers,
        reads: Window,
        writes: Window,
        poll: Callable[[], object],
    ) -> None:
        """`pairs` has each update's values and gradient, in the order that the step takes them."""
        self._pairs, self._others, self._poll = pairs, others, poll
        self._reads, self._writes = reads, writes
        self._half = SPAN_ELEMENTS * max(each.itemsize for pair in pairs.values() for each in pair)
        self._free = deque(buffers.of_size(2 * self._half))
        self._most_ahead = (len(self._free) + 1) // 2  # The rest are being written.
        self._unread = self._starts()
        self._ahead: deque[_Span] = deque()

    def _starts(self) -> Iterator[tuple[int, int]]:
        for update, (values, _) in self._pairs.items():
            for first in range(0, values.numel(), SPAN_ELEMENTS):
                yield update, first

    def _read_ahead(self) -> None:
        while len(self._ahead) < self._most_ahead and (start := next(self._unread, None)):
            while not self._free:
                self._writes.retire()
            update, first = start
            buffer, pair = self._free.popleft(), self._pairs[update]
            count = min(pair[0].numel() - first, SPAN_ELEMENTS)
            values, gradient = (
                half.view(tensor.dtype)[:count]
                for half, tensor in zip(buffer.split(self._half), pair, strict=True)  # type: ignore[no-untyped-call]
            )
            gather(pair[0], first, values, self._reads)
            gather(pair[1], first, gradient, self._reads)
            self._ahead.append(_Span(first, values, gradient, buffer))
            self._reads.then(partial(setattr, self._ahead[-1], "has_arrived", True))

    def fetch(self, update: int, first: int, count: int) -> tuple[int, int]:
        if update not in self._pairs:
            return self._others.fetch(update, first, count)
        self._poll()
        self._writes.retire_done()  # A pass may be waiting for those weights.
        self._read_ahead()
        span = self._ahead[0]
        while not span.has_arrived:
            self._reads.retire()
        skipped = first - span.first
        assert 0 <= skipped <= len(span.values) - count
        return span.values[skipped:].data_ptr(), span.gradient[skipped:].data_ptr()

    def commit(self, update: int, first: int, count: int) -> None:
        if update not in self._pairs:
            self._others.commit(update, first, count)
            return
        span = self._ahead[0]
        if first + count == span.first + len(span.values):
            scatter(self._pairs[update][0], span.first, span.values, self._writes)
            self._writes.then(partial(self._free.append, self._ahead.popleft().buffer))
