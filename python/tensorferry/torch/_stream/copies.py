"""The parts of a weight that are in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

from .weights import Part


def overlap(part: Part, offset: int, size: int) -> tuple[slice, slice] | None:
    """Where a part meets a range of its weight's bytes: in the part, and in the range."""
    first, last = max(offset, part.offset), min(offset + size, part.offset + part.nbytes)
    if first >= last:
        return None
    return slice(first - part.offset, last - part.offset), slice(first - offset, last - offset)


class Copies:
    def __init__(self, held: Iterable[tuple[Part, Tensor]]) -> None:
        self._held = sorted(held, key=lambda pair: pair[0].offset)

    def _within(self, offset: int, size: int) -> Iterator[tuple[Tensor, slice]]:
        for part, values in self._held:
            if found := overlap(part, offset, size):
                yield values[found[0]], found[1]

    def read(self, offset: int, target: Tensor) -> bool:
        """The weight's bytes from `offset` on, if they are all here."""
        covered, needed = 0, []
        for values, where in self._within(offset, len(target)):
            if where.start <= covered < where.stop:
                covered = where.stop
                needed.append((values, where))
        if covered < len(target):
            return False
        for values, where in needed:
            target[where].copy_(values)
        return True

    def write(self, offset: int, source: Tensor) -> None:
        for values, where in self._within(offset, len(source)):
            values.copy_(source[where])
