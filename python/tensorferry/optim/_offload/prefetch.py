"""State in batches: while one is in use, later ones are read and earlier ones written."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ..._native import Request
from .._offload_heap import HeapWatch
from .._offload_shelf import Arrival, Shelf, Swapped

_Subject = TypeVar("_Subject")

_LARGEST_BATCH = 16 << 20
_BATCHES_IN_LIMIT = 8
_BATCHES_AHEAD = 4


class Item(NamedTuple, Generic[_Subject]):
    """One parameter's state."""

    subject: _Subject
    wanted: Sequence[Swapped]
    size: int  # The memory that it will take, or a guess.
    weight: int  # Decides where batches end. The same on every rank, for their collectives' sake.


@dataclass
class Batch(Generic[_Subject]):
    shelf: Shelf
    items: list[Item[_Subject]]
    arrivals: dict[Swapped, Arrival] = field(default_factory=dict)
    requests: list[Request] = field(default_factory=list)
    size: int = 0

    def stow(self, tensor: Tensor, earlier: Swapped | None = None) -> Swapped:
        swapped, request = self.shelf.stow(tensor, self.arrivals[earlier] if earlier else None)
        self.requests.append(request)
        self.size += swapped.stored_bytes
        return swapped

    def wait(self) -> None:
        for request in self.requests:
            request.wait()
        self.requests.clear()


class Conveyor:
    def __init__(self, shelf: Shelf, memory_limit: int) -> None:
        self._shelf = shelf
        self._memory_limit = memory_limit

    def run(self, items: Iterable[Item[_Subject]], work: Callable[[Batch[_Subject]], None]) -> None:
        """Call `work` on each batch in turn, once its tensors have arrived.

        Whatever it stows is on disk when this returns. However it ends, no request is left running.
        """
        waiting = deque(self._batches(items))
        reading: deque[Batch[_Subject]] = deque()
        writing: deque[Batch[_Subject]] = deque()
        heap = HeapWatch()
        try:
            while waiting or reading:
                self._read_ahead(waiting, reading, writing)
                reading[0].wait()
                self._read_ahead(waiting, reading, writing)
                writing.append(reading.popleft())
                writing[-1].size = 0
                work(writing[-1])
                writing[-1].arrivals.clear()
                arriving = sum(each.stored_bytes for batch in reading for each in batch.arrivals)
                heap.tidy(arriving + sum(batch.size for batch in writing))
            for batch in writing:
                batch.wait()
        except BaseException:
            _stop([request for batch in (*writing, *reading) for request in batch.requests])
            raise

    def _batches(self, items: Iterable[Item[_Subject]]) -> Iterable[Batch[_Subject]]:
        most = min(self._memory_limit // _BATCHES_IN_LIMIT, _LARGEST_BATCH)
        batches: list[Batch[_Subject]] = []
        weight = 0
        for item in items:
            if not batches or weight + item.weight > most:
                batches.append(Batch(self._shelf, []))
                weight = 0
            batches[-1].items.append(item)
            batches[-1].size += item.size
            weight += item.weight
        return batches

    def _read_ahead(
        self,
        waiting: deque[Batch[_Subject]],
        reading: deque[Batch[_Subject]],
        writing: deque[Batch[_Subject]],
    ) -> None:
        while writing and all(request.done() for request in writing[0].requests):
            writing[0].wait()
            writing.popleft()
        while waiting and len(reading) <= _BATCHES_AHEAD:
            if self._fits([*writing, *reading, waiting[0]]):
                reading.append(waiting.popleft())
                self._start(reading[-1])
            elif reading:
                return
            else:
                writing[0].wait()
                writing.popleft()

    def _fits(self, batches: Sequence[Batch[_Subject]]) -> bool:
        """One batch may be of any size. A quarter of the limit is left for temporaries."""
        sizes = [batch.size for batch in batches]
        return sum(sizes) - max(sizes) <= self._memory_limit * 3 // 4

    def _start(self, batch: Batch[_Subject]) -> None:
        for arrival in self._shelf.fetch([each for item in batch.items for each in item.wanted]):
            batch.requests.append(arrival.request)
            batch.arrivals[arrival.swapped] = arrival


def _stop(requests: Sequence[Request]) -> None:
    for request in requests:
        request._start_cancel()
    for request in requests:
        # Waiting for a failed write keeps the store from reporting it a second time.
        with suppress(OSError):
            request.wait()
