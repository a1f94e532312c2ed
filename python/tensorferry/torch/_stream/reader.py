"""A source's bytes as a DiskTensor asks for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from ..._disk.storage import Backing, DiskStorage, Span
from ..._disk.store import DEFAULT_MEMORY_LIMIT
from ..._disk.tensor import DiskTensor, wrap
from ..._disk.view import View
from ..._io.window import Window
from .._tensors import CPU
from .blocks import start_reading, within
from .memory import MemoryScratch
from .sources import Source
from .transfer import read_bytes


def read_ranges(ranges: Iterable[tuple[Source, int, Tensor]], window: Window) -> None:
    """Fill each uint8 tensor from an offset in a source, which has at least one dimension."""
    direct = []
    for source, offset, memory in ranges:
        if source.runs is not None:
            direct.append((within(source.runs, offset, len(memory)), memory))
        else:
            row_bytes = source.nbytes // source.shape[0]
            first, skipped = divmod(offset, row_bytes)
            rows = source.narrow(0, first, -(-(skipped + len(memory)) // row_bytes))
            memory.copy_(read_bytes(rows)[skipped:][: len(memory)])
    start_reading(direct, window)


class _SourceBacking(Backing):
    def read(self, spans: Sequence[Span], window: Window) -> None:
        read_ranges([(storage.key, at, memory) for storage, at, memory in spans], window)

    def write(self, spans: Sequence[Span]) -> None:
        raise RuntimeError("a checkpoint's tensor can't be changed")


def on_disk(source: Source) -> DiskTensor:
    """To copy from."""
    backing = _SourceBacking(MemoryScratch(DEFAULT_MEMORY_LIMIT), "a tensor", "open it again")
    storage = DiskStorage(backing, source.reshape(source.shape or [1]), source.nbytes)
    return wrap(View.over(storage, source.dtype, source.shape, CPU))
