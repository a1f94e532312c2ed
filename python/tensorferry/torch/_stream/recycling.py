"""Host memory for short-lived tensors. New pages cost more than a small batch's arithmetic."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

from ..._native import empty

_ROUND_BYTES = 1 << 20


class Recycler:
    def __init__(self, most_idle: int) -> None:
        self._most_idle = most_idle
        self._idle: deque[memoryview] = deque()  # Any thread may add to it, at any moment.

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """It starts on a page. Its memory is used again once no tensor refers to it."""
        nbytes = prod(shape) * dtype.itemsize
        buffer = self._take(nbytes + -nbytes % _ROUND_BYTES)
        lent = buffer[:nbytes]
        weakref.finalize(lent, self._give_back, buffer).atexit = False
        return torch.frombuffer(lent, dtype=dtype).view(shape)

    def _give_back(self, buffer: memoryview) -> None:
        """All that torch.autograd.grad gave may come back at once, with none taken afterwards."""
        self._idle.append(buffer)
        with suppress(IndexError):  # Another thread has emptied it.
            while sum(map(len, list(self._idle)[:-1])) > self._most_idle:
                self._idle.popleft()

    def _take(self, nbytes: int) -> memoryview:
        idle = []
        with suppress(IndexError):  # Taken one by one, so that no other thread has the same.
            while True:
                idle.append(self._idle.pop())
        fitting = [each for each in idle if nbytes <= len(each) <= nbytes * 3 // 2]
        found, room = min(fitting, key=len, default=None), self._most_idle
        for buffer in idle:
            if buffer is not found and len(buffer) <= room:
                room -= len(buffer)
                self._idle.appendleft(buffer)
        return memoryview(empty(nbytes)) if found is None else found

    def clear(self) -> None:
        self._idle.clear()
