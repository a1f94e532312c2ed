"""Telling a caller how far a save or a load has got. The formats' waits do the counting."""

from __future__ import annotations

import time
from contextvars import ContextVar

from .._native import Guard, Request
from .._types import Progress as Progress

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from collections.abc import Callable

_INTERVAL_S = 0.1
_meter: ContextVar[_Meter | None] = ContextVar("tensorferry_progress", default=None)


class _Meter:
    def __init__(self, progress: Progress) -> None:
        if progress is None or not (callable(progress) or hasattr(progress, "update")):
            raise TypeError(f"progress must be a function or a tqdm, not {type(progress).__name__}")
        self._progress = progress
        self.total = self.finished = self._shown = 0
        self._due = 0.0

    def wait(self, request: Request) -> int:
        while True:
            if self.total and time.monotonic() >= self._due:
                # The last byte is kept for when the work is whole, checked and synced.
                self.show(min(self.finished + request._bytes_moved(), self.total - 1))
            if request._ends_within(_INTERVAL_S):
                size = request.wait()
                self.finished += size
                return size

    def advance(self, size: int) -> None:
        self.finished += size
        if self.total and time.monotonic() >= self._due:
            self.show(min(self.finished, self.total - 1))

    def finish(self) -> None:
        self.show(self.total)

    def show(self, done: int) -> None:
        more, self._shown = done - self._shown, done
        with reporting(None):  # What it reads or writes itself is no part of the work.
            if callable(self._progress):
                self._progress(done, self.total)
            else:
                self._progress.total = self.total
                self._progress.update(more)
        self._due = time.monotonic() + _INTERVAL_S


def reporting(progress: Progress) -> Guard:
    """Within this block, `expect` and `wait` keep `progress` informed."""
    own = None if progress is None else _Meter(progress)
    return Guard((_meter.set, own, _meter.get()), then=own.finish if own else None)


def expect(count_bytes: Callable[[], int]) -> None:
    """Say how much the whole work moves. Only the first call counts, and only if anyone listens."""
    if (meter := _meter.get()) and not meter.total:
        with reporting(None):  # What it reads to find out is no part of the work.
            meter.total = count_bytes()


def counter() -> Callable[[int], None] | None:
    """What to tell of bytes that move without `wait`, if anyone listens."""
    meter = _meter.get()
    return meter.advance if meter else None


def wait(request: Request) -> int:
    """As `request.wait`, once for each request."""
    meter = _meter.get()
    return meter.wait(request) if meter else request.wait()
