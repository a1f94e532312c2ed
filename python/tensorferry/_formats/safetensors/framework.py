"""What loading needs from an array library."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Protocol, TypeVar

from ..._types import AnyPath
from .header import Entry
from .reader import SafetensorsReader
from .shards import open_each

Array = TypeVar("Array")


class Framework(Protocol[Array]):
    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        """The item size and the shape of the entry's array."""

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[Array]:
        """Read whole tensors into new arrays, checked."""

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> Array:
        """An array of the entry's dtype, which takes over these bytes."""

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        """Pack the items that lie in `source` at these strides, in bytes, into all of `into`."""


def load_all(path: AnyPath, framework: Framework[Array]) -> dict[str, Array]:
    """Every tensor of a file, of an index's shards, or of the model in a folder."""
    arrays: dict[str, Array] = {}
    with closing(open_each(path)) as files:
        for reader, entries in files:
            names = [entry.name for entry in entries]
            arrays.update(zip(names, framework.load(reader, entries), strict=True))
    return arrays
