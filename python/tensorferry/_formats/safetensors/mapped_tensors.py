"""Tensors that are mapped one at a time."""

from __future__ import annotations

from functools import cached_property
from typing import Generic

from .framework import Array, Framework
from .reader import SafetensorsReader


class MappedTensors(Generic[Array]):
    """Copy-on-write views of one mapping, whose faults read 2 MiB at a time. Nothing is checked."""

    def __init__(self, reader: SafetensorsReader, framework: Framework[Array]) -> None:
        self._reader, self._framework = reader, framework

    @cached_property
    def _whole(self) -> memoryview:
        """Empty if the file can't be mapped."""
        try:
            file = self._reader.file
            return memoryview(file._map(file.size))
        except (OSError, MemoryError):
            return memoryview(b"")

    def get(self, name: str) -> Array | None:
        """None if it is empty or out of alignment, or the framework lacks its dtype."""
        entry = self._reader.entries[name]
        try:
            item_size, shape = self._framework.measure(entry, self._reader.path)
        except TypeError:
            return None
        end = entry.offset + entry.size
        if not entry.size or entry.offset % item_size or end > len(self._whole):
            return None
        return self._framework.wrap(self._whole[entry.offset : end], entry, shape)
