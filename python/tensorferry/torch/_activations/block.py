"""One saved storage, and its moves between memory and the store."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._compat.autograd import has_tensors
from ..._io.memory import PAGE
from ..._io.window import Window
from ..._native import Store, empty
from .huge_pages import prefer_huge_pages

_numbers = count()


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Block:
    """A storage that is in memory, on disk or both. Its disk space goes with it.

    Only the end of a transfer changes where the bytes are said to be, so one that fails or is
    cancelled loses nothing.
    """

    def __init__(self, storage: UntypedStorage, store: Store, on_disk: dict[int, int]) -> None:
        """`on_disk` has the size of each block that takes space there, by number."""
        self.number = next(_numbers)
        self.memory: UntypedStorage | None = storage
        self.nbytes = storage.nbytes()
        self.is_stored = self.is_writing = False
        self._incoming: UntypedStorage | None = None
        self.device, self._stream = storage.device, current_stream(storage.device)
        self._lead = 0
        self._key = ("activation", self.number)
        self._store, self._on_disk = store, on_disk

    def __del__(self) -> None:
        # Ctrl-C may have ended __init__.
        if hasattr(self, "_on_disk") and self._on_disk.pop(self.number, None) is not None:
            with suppress(KeyError, OSError, ValueError):  # Never written, or in a forked child.
                del self._store[self._key]

    @property
    def is_reading(self) -> bool:
        return self._incoming is not None

    def is_idle(self) -> bool:
        """Whether this alone keeps it in memory. If so, nothing can change its bytes."""
        if self.memory is None or has_tensors(self.memory):
            return False
        self.nbytes = self.memory.nbytes()  # Its last user may have resized it.
        return True

    def can_share(self, storage: UntypedStorage) -> bool:
        """Whether it can stand for a storage as that is now, for the current stream."""
        if self.memory is not storage or self.number in self._on_disk:
            return False
        stream = current_stream(self.device)
        return stream is None or bool(stream.cuda_stream == self._stream.cuda_stream)

    def write(self, window: Window) -> None:
        assert self.memory is not None
        source = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.memory)
        self._lead = source.data_ptr() % PAGE
        if source.is_cpu:
            prefer_huge_pages(source.data_ptr(), self.nbytes)
        self._on_disk[self.number] = self.nbytes
        self.is_writing = True
        self._start(window, self._store.put, source, Block._written)

    def read(self, window: Window) -> None:
        with self._on_its_stream():
            if self._stream is None:
                # At the same place in a page, the read needs no copy, and kernels that choose
                # their loops by alignment round as they would have.
                room = empty(self._lead + self.nbytes)
                into = torch.frombuffer(room, dtype=torch.uint8, offset=self._lead)
            else:
                into = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        self._incoming = into.untyped_storage()
        self._start(window, self._store.get, into, Block._arrived)

    def forget_transfer(self) -> None:
        self.is_writing, self._incoming = False, None

    def _start(
        self, window: Window, move: Any, memory: Tensor, end: Callable[[Block], None]
    ) -> None:
        then = partial(_if_alive, weakref.ref(self), end)
        with self._on_its_stream():
            window.add(map(move, [self._key], [memory]), size=self.nbytes, then=[then])

    def _on_its_stream(self) -> AbstractContextManager[object]:
        """The one that saved it, which is also where autograd will use it."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _written(self) -> None:
        self.is_stored, self.is_writing = True, False

    def _arrived(self) -> None:
        self.memory, self._incoming = self._incoming, None


def _if_alive(reference: weakref.ref[Block], action: Callable[[Block], None]) -> None:
    if block := reference():
        action(block)
