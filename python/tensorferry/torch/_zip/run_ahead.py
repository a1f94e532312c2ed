"""Unpickling before the bytes come. Done after each batch, it would hold up the next."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.serialization import default_restore_location

from ..._compat.serialization import only_wraps_storages, unpickle
from ..._formats.zip.reader import Archive, Record
from ..._io.memory import SMALLEST_LARGE
from .batches import BATCH_BYTES, Batches, Place


def can_run_ahead(archive: Archive, pickled: bytes) -> bool:
    """Whether nothing looks at the bytes meanwhile, and few of them need a copy."""
    copied = sum(each.size for each in archive.records.values() if each.size < SMALLEST_LARGE)
    return copied <= BATCH_BYTES and only_wraps_storages(pickled)


class RunAhead:
    def __init__(self, batches: Batches, check: Callable[[Record, int], None]) -> None:
        self._batches, self._check = batches, check
        self.is_on = False
        # What torch was given before its bytes came.
        self._unfilled: deque[tuple[Record, Place, Tensor]] = deque()

    def unpickle(self, reader: Any, map_location: Any, options: dict[str, Any]) -> Any:
        """`reader` gets its storages from `take_unfilled` for as long as this `is_on`."""

        def restore(storage: UntypedStorage, saved_on: str) -> Any:
            location = saved_on if map_location is None else "cpu"
            restored = default_restore_location(storage, location)  # type: ignore[no-untyped-call]
            if restored is storage or not self.is_on:
                return restored
            self._catch_up()  # A registered deserializer has copied it, too soon.
            return restore(storage, saved_on)

        self.is_on = True
        loaded = unpickle(reader, restore, None, options)
        self._catch_up()
        return loaded

    def take_unfilled(self, record: Record) -> Tensor:
        place = self._batches.places.pop(record.name)
        oldest = max(0, place[0] - self._batches.ahead)
        while self._unfilled and self._unfilled[0][1][0] < oldest:
            self._fill_oldest()
        tensor = self._batches.peek(place, oldest)
        if record.size < SMALLEST_LARGE:  # A wrong shape makes torch reallocate such a storage.
            tensor = torch.empty_like(tensor)
        self._unfilled.append((record, place, tensor))
        return tensor

    def stop(self) -> None:
        self._unfilled.clear()

    def _fill_oldest(self) -> None:
        record, place, given = self._unfilled.popleft()
        tensor, crc = self._batches.take(record, place)
        self._check(record, crc)
        if given is not tensor:
            given.copy_(tensor)

    def _catch_up(self) -> None:
        self.is_on = False
        while self._unfilled:
            self._fill_oldest()
