"""An archive's storages, read ahead in the order that its pickle needs them."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..._formats.zip.reader import Archive, Record
from ..._io.batch import in_groups, new_checksums, read_checksummed
from ..._io.window import Window
from ..._native import File
from .._tensors import CPU, empty_bytes

# Within one turn of the engine's, so that batches arrive in the order that the pickle needs them.
BATCH_BYTES = 24 << 20
_BATCH_RECORDS = 1024
_BATCHES_AHEAD = 4
# If the storages stay there, batches are more and larger: the memory of each ends in small pages.
_SCALE_IN_PLACE = 4
_TAKEN = torch.empty(0, device=CPU)

Place = tuple[int, int]  # A batch's number, and an index in it.


def read_now(archive: Archive, record: Record, into: Tensor) -> int:
    """Returns the checksum."""
    return read_checksummed(archive.extent.file, [(into, archive.data_offset(record))])[0]


class _Batch:
    """Records that are read in one request, each with its local header."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.has_started = self.has_arrived = False
        self.headers: list[bytearray] = []
        self.tensors: list[Tensor] = []
        self.checksums: array[int] = new_checksums(2 * len(records))

    def allocate(self, device: torch.device) -> None:
        ranges = [(record.likely_offset, record.size) for record in self.records]
        self.tensors = empty_bytes(ranges, device)
        self.headers = [bytearray(record.header_size) for record in self.records]

    def start(self, file: File, window: Window) -> None:
        offsets = [record.likely_offset for record in self.records]
        offsets += [record.header_offset for record in self.records]
        is_checked = any(record.crc for record in self.records)
        memory: list[Any] = [*self.tensors, *self.headers]
        read = file._read_new(memory, offsets, self.checksums if is_checked else None)
        window.add([read], then=[self._arrive])
        self.has_started = True

    def _arrive(self) -> None:
        self.has_arrived = True


class Batches:
    def __init__(
        self,
        archive: Archive,
        wanted: list[Record],
        device_of: Callable[[Record], torch.device],
        stays_in_place: bool,
    ) -> None:
        self._archive, self._device_of = archive, device_of
        scale = _SCALE_IN_PLACE if stays_in_place else 1
        self.ahead, most_bytes = scale * _BATCHES_AHEAD, scale * BATCH_BYTES
        # Keys are numbers that count up in the order that the pickle needs them.
        ordered = sorted(wanted, key=lambda record: (len(record.name), record.name))
        self._batches = [
            _Batch(group)
            for _, records in groupby(ordered, device_of)
            for group in in_groups(records, lambda each: each.size, most_bytes, _BATCH_RECORDS)
        ]
        self._window = Window()
        # By name. Whoever is going to take a record removes it.
        self.places: dict[str, Place] = {
            record.name: (number, index)
            for number, batch in enumerate(self._batches)
            for index, record in enumerate(batch.records)
        }

    def take(self, record: Record, place: Place) -> tuple[Tensor, int]:
        """Wait for a record's bytes and their checksum."""
        number, index = place
        batch = self._batches[number]
        if not batch.has_arrived:
            self._read_ahead(number)
        while not batch.has_arrived:
            self._window.retire()
        tensor, batch.tensors[index] = batch.tensors[index], _TAKEN
        if self._archive.data_offset(record, batch.headers[index]) != record.likely_offset:
            return tensor, read_now(self._archive, record, tensor)
        return tensor, batch.checksums[index]

    def peek(self, place: Place, oldest: int) -> Tensor:
        """The memory that a record is coming to. No batch before `oldest` is still wanted."""
        number, index = place
        if not self._batches[number].has_started:
            self._read_ahead(oldest)
        return self._batches[number].tensors[index]

    def stop(self) -> None:
        self._window.cancel()
        self._batches.clear()

    def _read_ahead(self, number: int) -> None:
        """Not before the first storage is wanted: torch's own small reads would queue behind it."""
        due = [b for b in self._batches[number : number + self.ahead + 1] if not b.has_started]
        # All the memory first: mapping any waits for the workers that are faulting pages in.
        for batch in due:
            batch.allocate(self._device_of(batch.records[0]))
        for batch in due:
            batch.start(self._archive.extent.file, self._window)
