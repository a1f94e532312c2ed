"""Where changed weights go when there is no swap directory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._disk.limit import MemoryLimit
from ..._disk.storage import Backing, DiskStorage, Span
from ..._io.window import Window
from .._tensors import CPU
from .transfer import new_bytes

_OVER_LIMIT = (
    "{action} holds {nbytes:,} bytes of a streamed model in memory, and memory_limit is {limit:,}"
)


class MemoryScratch(MemoryLimit):
    def __init__(self, memory_limit: int) -> None:
        super().__init__(memory_limit, _OVER_LIMIT)
        self.folders: list[str] = []
        self.held: dict[int, int] = {}
        self.gradient_sizes: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # By hook.

    def allocate(self, nbytes: int) -> DiskStorage:
        self.warn_if_over_limit(sum(list(self.held.values())) + nbytes, "changing weights")
        with torch.inference_mode(False):
            memory = new_bytes(nbytes, CPU).zero_()
        self.held[id(memory)] = nbytes
        return DiskStorage(_MemoryBacking(self), memory, nbytes)


class _MemoryBacking(Backing):
    """A storage's key is its bytes."""

    def __init__(self, scratch: MemoryScratch) -> None:
        super().__init__(scratch, "this DiskTensor", "make it again")
        self._held = scratch.held

    def read(self, spans: Sequence[Span], window: Window) -> None:
        for storage, offset, memory in spans:
            memory.copy_(storage.key[offset : offset + len(memory)])

    def write(self, spans: Sequence[Span]) -> None:
        for storage, offset, memory in spans:
            storage.key[offset : offset + len(memory)] = memory

    def release(self, key: Any, nbytes: int) -> None:
        self._held.pop(id(key), None)
