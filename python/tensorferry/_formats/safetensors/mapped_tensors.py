"""Tensors that are mapped one at a time."""

from __future__ import annotations

from functools import cached_property
from typing import Generic

from ..._native import crc32_of_mapping
from .framework import Array, Framework
from .header import Entry
from .reader import SafetensorsReader

_CHECKED_AT_ONCE = 4 << 20  # The kernel reads the next piece meanwhile.


class MappedTensors(Generic[Array]):
    """Copy-on-write views of one mapping, whose faults read 2 MiB at a time."""

    def __init__(self, reader: SafetensorsReader, framework: Framework[Array]) -> None:
        self._reader, self._framework = reader, framework
        self._checked: set[str] = set()

    @cached_property
    def _whole(self) -> memoryview:
        """Empty if the file can't be mapped."""
        try:
            file = self._reader.file
            return memoryview(file._map(file.size))
        except (OSError, MemoryError):
            return memoryview(b"")

    def check(self, name: str) -> None:
        """Only the first time, when nobody has changed the view."""
        saved = self._reader.checksums
        if saved is not None and name not in self._checked:
            entry = self._reader.entries[name]
            if self._checksum(entry) != saved[name]:
                self._reader.check([entry])  # A read tells what is wrong, if anything is.
            self._checked.add(name)

    def _checksum(self, entry: Entry) -> int | None:
        data = self._whole[entry.offset : entry.offset + entry.size]
        crc: int | None = 0 if len(data) == entry.size else None
        while data and crc is not None:
            crc, data = crc32_of_mapping(data[:_CHECKED_AT_ONCE], crc), data[_CHECKED_AT_ONCE:]
        return crc

    def get(self, name: str) -> Array | None:
        """Checked. None if it is empty or out of alignment, or the framework lacks its dtype."""
        self.check(name)
        entry = self._reader.entries[name]
        try:
            item_size, shape = self._framework.measure(entry, self._reader.path)
        except TypeError:
            return None
        end = entry.offset + entry.size
        if not entry.size or entry.offset % item_size or end > len(self._whole):
            return None
        return self._framework.wrap(self._whole[entry.offset : end], entry, shape)
