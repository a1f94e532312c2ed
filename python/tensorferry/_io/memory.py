"""Memory to load into."""

from __future__ import annotations

from collections.abc import Sequence

from .._native import allocate_arena

PAGE = 4096
# Anything smaller is staged with its neighbours, and is best left to the framework's allocator.
SMALLEST_PLACED = 128 << 10


def place(ranges: Sequence[tuple[int, int, int]]) -> list[memoryview]:
    """Allocate memory for each (file offset, size, alignment), to be freed with its last view.

    Where the alignment allows, an address is congruent with its offset, so no copy is needed.
    The ranges share huge pages: apart, each would end in small ones, which cost far more to touch.
    """
    leads = [0 if offset % alignment else offset % PAGE for offset, _, alignment in ranges]
    arena = allocate_arena([lead + size for lead, (_, size, _) in zip(leads, ranges, strict=True)])
    return [memoryview(each)[lead:] for lead, each in zip(leads, arena, strict=True)]
