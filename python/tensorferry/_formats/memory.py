"""Memory to load into."""

from __future__ import annotations

from collections.abc import Sequence

from .._native import empty

PAGE = 4096
# Anything smaller is staged with its neighbours, and is best left to the framework's allocator.
SMALLEST_PLACED = 128 << 10


def place(ranges: Sequence[tuple[int, int, int]]) -> list[memoryview]:
    """Allocate memory for each (file offset, size, alignment), to be freed with its last view.

    Where the alignment allows, an address is congruent with its offset, so no copy is needed.
    """
    views = []
    for offset, size, alignment in ranges:
        lead = 0 if offset % alignment else offset % PAGE
        views.append(memoryview(empty(lead + size))[lead:])
    return views
