"""Bounded read-ahead and write-behind."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import NamedTuple, Self, TypeVar

from .._native import Request, empty
from .progress import wait

_Value = TypeVar("_Value")


class _Batch(NamedTuple):
    requests: list[Request]
    actions: list[Callable[[], object]]
    size: int
    counted: bool


class Window:
    """Batches of requests in flight, which are retired in the order that they were added.

    End its `with` block with `drain`. If anything raises, the block's end cancels the rest.
    """

    def __init__(self, depth: int | None = None, *, counted: bool = True) -> None:
        """`add` leaves at most `depth` batches in flight. `counted` bytes show as progress."""
        self._depth = depth
        self._counted = counted
        self._batches: deque[_Batch] = deque()

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def sizes(self) -> list[int]:
        """The memory that each batch in flight was said to hold."""
        return [batch.size for batch in self._batches]

    def add(
        self,
        requests: Iterable[Request],
        *,
        size: int = 0,
        then: Iterable[Callable[[], object]] = (),
        counted: bool = False,
    ) -> None:
        """Add a batch, with the actions that follow it. An iterator may start the requests."""
        batch = _Batch([], list(then), size, counted or self._counted)
        self._batches.append(batch)  # First, so that an iterator that fails loses none of them.
        batch.requests.extend(requests)
        while self._depth is not None and len(self._batches) > self._depth:
            self.retire()

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` once every batch so far is retired."""
        if self._batches:
            self._batches[-1].actions.append(action)
        else:
            action()

    def retire(self) -> None:
        """Wait for the oldest batch, and call its actions or raise its failure."""
        batch = self._batches[0]
        for request in batch.requests:
            wait(request) if batch.counted else request.wait()
        for action in self._batches.popleft().actions:
            action()

    def retire_done(self) -> None:
        """Retire what needs no waiting."""
        while self._batches and all(request.done() for request in self._batches[0].requests):
            self.retire()

    def drain(self) -> None:
        while self._batches:
            self.retire()

    def cancel(self) -> None:
        """Abandon every batch and its actions. Nothing touches their memory after this."""
        requests = [request for batch in self._batches for request in batch.requests]
        for request in requests:
            request._start_cancel()
        for request in requests:
            if not request.cancel():
                # The caller has a failure to raise. Its file or store need not raise this one too.
                with suppress(OSError, EOFError, ValueError):
                    request.wait()
        self._batches.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # Draining here could be interrupted before its `try`, and leave requests running.
        is_abandoned = kind is None and bool(self._batches)
        self.cancel()
        assert not is_abandoned, "a window was left without being drained"


def read_ahead(
    reads: Iterable[tuple[Iterable[Request], _Value]], ahead: int, *, counted: bool = True
) -> Generator[_Value, None, None]:
    """Give each value once its requests are done, with those of `ahead` more on their way.

    `reads` starts the requests as it is iterated. Close the result if it may be left unfinished.
    """
    arrived: deque[_Value] = deque()
    with Window(ahead, counted=counted) as window:
        for requests, value in reads:
            window.add(requests, then=[partial(arrived.append, value)])
            if arrived:
                yield arrived.popleft()
        while window:
            window.retire()
            yield arrived.popleft()


def buffers(size: int, ahead: int) -> Iterator[memoryview]:
    """Buffers to use in turn, each free again by then, for a window that is `ahead` deep."""
    return cycle(memoryview(empty(size)) for _ in range(ahead + 1))
