"""Reading the next tensors early, for a caller that asks for one at a time."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Generic, NamedTuple

from ..._io.batch import in_groups
from ..._io.window import Window
from ..._native import Request
from .framework import Array, Framework
from .header import Entry
from .reader import SafetensorsReader

# It reads this far ahead at first, and further by a multiple of what the caller has taken.
_FIRST_BYTES = 1 << 20
_GROWTH = 4
_MOST_BYTES = 256 << 20
_BATCH_BYTES = 64 << 20  # The memory of each ends in small pages, which are slow to touch.
_BATCH_TENSORS = 256
_LEAST_COST = 4096  # Of a tensor, however small.
_JITTER = 8  # How many places out of turn a pool of threads may ask.
_NUMBER = re.compile(r"\d+")

Place = tuple[SafetensorsReader, Entry]


class _Order(NamedTuple):
    names: Sequence[str]
    positions: Mapping[str, int]


class _Read(NamedTuple, Generic[Array]):
    array: Array
    request: Request
    checksums: Sequence[int]
    position: int  # In its request.


class ReadAhead(Generic[Array]):
    """It starts when names come in an order that it knows. A wrong guess costs only time."""

    def __init__(self, places: Mapping[str, Place], framework: Framework[Array]) -> None:
        self._places, self._framework = places, framework
        self._reads: dict[str, _Read[Array]] = {}
        self._taken: list[str] = []  # Since the last plan.
        self._is_closed = False
        # It guards what follows. Nobody waits for it, so a signal handler or a fork can't hang.
        self._planning = threading.Lock()

        self._window = Window(counted=False)
        self._orders: list[_Order] = []
        self._more_orders = _likely_orders(places)
        self._previous: str | None = None
        self._run, self._needed_run = 0, 1
        self._order: _Order | None = None
        self._next = 0  # In that order.
        self._had: set[str] = set()  # By the caller, in this pass over the names.
        self._held: set[str] = set()
        self._held_bytes = self._allowance = 0

    def get(self, name: str) -> Array:
        reader, entry = self._places[name]
        read = self._reads.pop(name, None)
        self._taken.append(name)
        self._plan()
        if read is not None:
            read.request._ends_within(math.inf)  # What a signal handler raises must get through.
            try:
                read.request.wait()
            except (OSError, EOFError):
                pass  # The fault may be a neighbour's, or a fork's.
            else:
                reader.compare([entry], read.checksums[read.position : read.position + 1])
                return self._framework.place(read.array)
        return self._framework.load(reader, [entry])[0]

    def close(self) -> None:
        self._is_closed = True
        self._plan()

    def _plan(self) -> None:
        """Whoever has the lock also does the work of those who find it taken."""
        while self._taken or (self._is_closed and self._order):
            if not self._planning.acquire(blocking=False):
                return
            try:
                if self._is_closed:
                    self._taken.clear()
                    self._drop()
                while self._taken:
                    self._note(self._taken.pop(0))
                self._top_up()
            finally:
                self._planning.release()

    def _drop(self) -> None:
        """Give up what nobody has asked for. A thread that waits for it reads it anew."""
        self._order, self._reads = None, {}
        self._held, self._held_bytes = set(), 0
        self._window.cancel()

    def _cost(self, name: str) -> int:
        return max(_LEAST_COST, self._places[name][1].size)

    def _note(self, name: str) -> None:
        previous, self._previous = self._previous, name
        if name in self._had:
            self._had.clear()
        self._had.add(name)
        if name in self._held:
            self._held.discard(name)
            self._held_bytes -= self._cost(name)
            self._reads.pop(name, None)  # If it was started as another thread asked for it.
        elif not (self._order and 0 <= self._order.positions[name] - self._next < _JITTER):
            if previous is None:
                return
            order = self._order_of(previous, name)
            self._run = self._run + 1 if order else 0
            if not order or self._run < self._needed_run:
                return
            if self._held:  # The last guess was wrong, so the next needs more to go on.
                self._needed_run *= 2
            if self._held_bytes > _MOST_BYTES // 2:  # Less is kept, since its turn may yet come.
                self._drop()
            self._order, self._next = order, order.positions[name] + 1
            self._run = 0
            self._allowance = self._held_bytes + _FIRST_BYTES + _GROWTH * self._cost(previous)
        self._allowance = min(_MOST_BYTES, self._allowance + _GROWTH * self._cost(name))

    def _order_of(self, previous: str, name: str) -> _Order | None:
        for order in self._orders:
            if order.positions[name] == order.positions[previous] + 1:
                return order
        if (names := next(self._more_orders, None)) is None:
            return None
        self._orders.append(_Order(names, {each: at for at, each in enumerate(names)}))
        return self._order_of(previous, name)

    def _top_up(self) -> None:
        order, room = self._order, self._allowance - self._held_bytes
        if not order or room < min(_BATCH_BYTES, self._allowance // 2):
            return
        try:
            self._window.retire_done()
        except (OSError, EOFError):
            self._drop()  # Whoever asks for the tensor at fault will meet the error again.
            return
        due = []
        while self._next < len(order.names):
            name = order.names[self._next]
            if name not in self._had and name not in self._held:
                room -= self._cost(name)
                if room < 0:
                    break
                due.append(self._places[name])
            self._next += 1
        for reader, places in groupby(due, lambda place: place[0]):
            entries = (entry for _, entry in places)
            for batch in in_groups(entries, lambda entry: entry.size, _BATCH_BYTES, _BATCH_TENSORS):
                with suppress(TypeError, MemoryError, EOFError):  # Likewise.
                    self._start(reader, batch)

    def _start(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> None:
        arrays = self._framework.allocate(entries, reader.path)
        request, checksums = reader.start_new(entries, arrays)
        self._window.add([request])
        for position, (entry, array) in enumerate(zip(entries, arrays, strict=True)):
            self._held.add(entry.name)
            self._held_bytes += self._cost(entry.name)
            self._reads[entry.name] = _Read(array, request, checksums, position)


def in_data_order(places: Mapping[str, Place]) -> list[str]:
    return sorted(places, key=lambda name: (places[name][0].path, *places[name][1][3:5]))


def _likely_orders(places: Mapping[str, Place]) -> Iterator[list[str]]:
    yield sorted(places)
    yield list(places)  # As they were saved.
    yield in_data_order(places)
    # transformers counts layers in numbers.
    yield sorted(places, key=lambda name: _NUMBER.sub(lambda digits: digits[0].zfill(20), name))
