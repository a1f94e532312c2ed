"""Which saved storages are in memory.

The graph owns the blocks, and the pool refers to them weakly, so a graph that is dropped takes its
memory and disk space with it. The pool keeps no running totals for Ctrl-C to put out of step: it
counts afresh each time that a share of the limit has been saved or used.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from weakref import WeakValueDictionary, ref

from torch import UntypedStorage

from ..._disk.access import Access
from ..._disk.heap import HeapTrimmer
from ..._disk.store import Swap
from ..._io.window import Window
from .block import Block
from .huge_pages import keep_heap_room

_COUNTS_PER_LIMIT = 16
# A node unpacks its own tensors in any order, so this many later ones may be still to come.
_MOST_IN_A_NODE = 16
_SMALLEST_HEAP_SLACK = 32 << 20
_MOST_HEAP_ROOM = 512 << 20


class Use:
    """One saving of a block. The backward pass needs them in about the reverse of their order."""

    __slots__ = ("__weakref__", "block", "is_expected", "position")

    def __init__(self, block: Block, position: int) -> None:
        self.block, self.position, self.is_expected = block, position, True


class Pool:
    def __init__(self, swap: Swap) -> None:
        self._swap = swap
        self._access = Access("offload_activations")
        self._heap = HeapTrimmer()
        self._interval = swap.memory_limit // _COUNTS_PER_LIMIT
        self._limit = swap.memory_limit - self._interval
        self._uncounted = 0
        self._positions = count()
        self._uses: dict[int, ref[Use]] = {}  # By position.
        self._by_storage: WeakValueDictionary[int, Block] = WeakValueDictionary()
        # By number, and those that were saved last come last.
        self._in_memory: WeakValueDictionary[int, Block] = WeakValueDictionary()
        self._on_disk: dict[int, int] = {}
        self._reserved = 0
        self._frees_host_memory = False
        self._writes, self._reads = Window(counted=False), Window(counted=False)
        self._process = os.getpid()

    def __del__(self) -> None:
        if getattr(self, "_process", None) == os.getpid():
            self._cancel()

    def save(self, storage: UntypedStorage) -> Use:
        with self._access.holding():
            block = self._by_storage.get(id(storage))
            if block is None or not block.can_share(storage):
                block = Block(storage, self._swap.store, self._on_disk)
                self._by_storage[id(storage)] = block
                self._uncounted += block.nbytes
            self._in_memory.pop(block.number, None)
            self._in_memory[block.number] = block
            use = Use(block, next(self._positions))
            self._uses[use.position] = ref(use, partial(self._uses.pop, use.position))
            if self._uncounted >= self._interval:
                self._transferring(self._write_behind)
            return use

    def fetch(self, use: Use) -> UntypedStorage:
        with self._access.holding():
            use.is_expected = False
            self._uncounted += use.block.nbytes
            while (storage := use.block.memory) is None or self._uncounted >= self._interval:
                self._transferring(partial(self._read_ahead, use))
            return storage

    def end_forward(self) -> None:
        """The pass has let go of its last tensors."""
        self._transferring(self._write_behind)
        if self._frees_host_memory:
            with self._access.changing():
                keep_heap_room(min(self._reserved, _MOST_HEAP_ROOM))

    def _transferring(self, work: Callable[[], None]) -> None:
        with self._access.changing():
            try:
                self._uncounted = 0
                self._writes.retire_done()
                self._reads.retire_done()
                work()
                if self._on_disk:
                    self._heap.trim(0, max(self._limit // 4, _SMALLEST_HEAP_SLACK))
            except BaseException:
                self._cancel()
                self._release_reservation()
                raise

    def _cancel(self) -> None:
        try:
            self._writes.cancel()
            self._reads.cancel()
        finally:
            for block in self._blocks():
                block.forget_transfer()

    def _blocks(self) -> list[Block]:
        return [block for each in self._in_memory.valuerefs() if (block := each())]

    def _count(self, needed: Block | None) -> tuple[list[Block], list[Block], int]:
        """The idle blocks that are not on disk, those that are, and the room beside the first.

        What an operation is using does not count against the limit, nor what it `needed` now.
        """
        idle = [b for b in self._blocks() if b is not needed and not b.is_writing and b.is_idle()]
        unwritten = [block for block in idle if not block.is_stored]
        in_flight = sum(self._writes.sizes) + sum(self._reads.sizes)
        if needed and (needed.is_reading or needed.is_writing):
            in_flight -= needed.nbytes
        stored = [block for block in idle if block.is_stored]
        return unwritten, stored, self._limit - in_flight - _size(unwritten)

    def _write_behind(self, needed: Block | None = None) -> None:
        """The newest half of the limit stays unwritten, because the backward pass starts there."""
        unwritten, stored, room = self._count(needed)
        for block in _oldest(unwritten, _size(unwritten) - self._limit // 2):
            self._reserve(block.nbytes)
            self._frees_host_memory |= block.device.type == "cpu"
            block.write(self._writes)
        while room < 0 and (window := self._writes or self._reads):
            window.retire()
            window.retire_done()
            _, stored, room = self._count(needed)
        if not needed:
            self._evict(stored, _size(stored) - room)

    def _read_ahead(self, use: Use) -> None:
        needed = use.block
        self._write_behind(needed)
        _, stored, room = self._count(needed)
        wanted: dict[Block, None] = {}
        for block in self._expected_after(use):
            if block is needed or block in wanted or block.is_reading or not block.is_stored:
                continue
            if block.memory is not None and not block.is_idle():
                continue  # Room for what is in use would push out what has just been read.
            if block.nbytes > room:
                break
            room -= block.nbytes
            wanted[block] = None
        others = [block for block in stored if block not in wanted]
        self._evict(others, _size(others) - room)
        for block in (needed, *wanted):
            if block.memory is None and not block.is_reading:
                self._in_memory[block.number] = block
                block.read(self._reads)
        while needed.is_reading and self._reads:
            self._reads.retire()
        if needed.memory is None:  # A second Ctrl-C came while its read was being cancelled.
            needed.forget_transfer()

    def _expected_after(self, use: Use) -> Iterator[Block]:
        positions = list(self._uses)
        end = min(bisect_left(positions, use.position) + _MOST_IN_A_NODE, len(positions))
        for position in reversed(positions[:end]):
            if (reference := self._uses.get(position)) and (other := reference()):
                if position < use.position:
                    other.is_expected = True
                    yield other.block
                elif other.is_expected and other.block.memory is not None:
                    yield other.block

    def _evict(self, stored: list[Block], nbytes: int) -> None:
        for block in _oldest(stored, nbytes):
            block.memory = None
            del self._in_memory[block.number]

    def _reserve(self, nbytes: int) -> None:
        """Keep the most that was ever needed, so that each step writes over the last one's."""
        more = sum(list(self._on_disk.values())) + nbytes - self._reserved
        if more > 0:
            self._swap.reserve_more(more)
            self._reserved += more

    def _release_reservation(self) -> None:
        """The disk may be full, and the program about to save a checkpoint."""
        reserved, self._reserved = self._reserved, 0
        with suppress(OSError):  # The caller has a failure to raise.
            self._swap.reserve_more(-reserved)


def _size(blocks: list[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _oldest(blocks: list[Block], nbytes: int) -> Iterator[Block]:
    """As few of the first as make up that many bytes."""
    for block in blocks:
        if nbytes <= 0:
            return
        nbytes -= block.nbytes
        yield block
