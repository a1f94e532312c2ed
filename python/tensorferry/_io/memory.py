"""Memory to load into."""

from __future__ import annotations

from collections.abc import Sequence

from .._native import allocate_arena

PAGE = 4096
# Anything smaller is staged with its neighbours, and is best left to the framework's allocator.
SMALLEST_LARGE = 128 << 10


def allocate_large(ranges: Sequence[tuple[int, int, int]]) -> list[memoryview | None]:
    """Memory for each (file offset, size, alignment), freed with its last view. None if small.

    Where the alignment allows, an address lines up with its offset, so no copy is needed.
    The ranges share huge pages: apart, each would end in small ones, which cost far more to touch.
    """
    leads = {
        index: 0 if offset % alignment else offset % PAGE
        for index, (offset, size, alignment) in enumerate(ranges)
        if size >= SMALLEST_LARGE
    }
    if not leads:
        return [None] * len(ranges)
    arena = allocate_arena([lead + ranges[index][1] for index, lead in leads.items()])
    views = {at: memoryview(each)[leads[at] :] for at, each in zip(leads, arena, strict=True)}
    return list(map(views.get, range(len(ranges))))


def allocate(offset: int, size: int, alignment: int) -> memoryview:
    """Memory for one range of any size."""
    large = allocate_large([(offset, size, alignment)])[0] if size >= SMALLEST_LARGE else None
    return large or memoryview(bytearray(size))
