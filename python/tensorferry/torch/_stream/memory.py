"""Where changed weights go when there is no swap directory."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._disk.storage import Backing, DiskStorage, Span
from ..._io.window import Window
from .._tensors import CPU
from .transfer import new_bytes


class MemoryScratch:
    def __init__(self, memory_limit: int) -> None:
        self.memory_limit = memory_limit
        self.folders: list[str] = []
        self.held: dict[int, int] = {}
        self.gradient_sizes: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # By hook.
        self._has_warned = False

    def allocate(self, nbytes: int) -> DiskStorage:
        self.warn_if_over_limit(sum(list(self.held.values())) + nbytes, "changing weights")
        with torch.inference_mode(False):
            memory = new_bytes(nbytes, CPU).zero_()
        self.held[id(memory)] = nbytes
        return DiskStorage(_MemoryBacking(self), memory, nbytes)

    def warn_if_over_limit(self, nbytes: int, action: str) -> None:
        if nbytes > self.memory_limit and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{action} holds {nbytes:,} bytes of a streamed model in memory, and memory_limit "
                f"is {self.memory_limit:,}",
                RuntimeWarning,
                stacklevel=2,
            )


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
