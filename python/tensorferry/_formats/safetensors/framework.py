"""What loading needs from an array library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from ..._types import Memory
from .header import Entry
from .reader import SafetensorsReader

Array = TypeVar("Array", bound=Memory)


class Framework(Protocol[Array]):
    """It knows the device that arrays go to, and the dtype that floats get."""

    is_on_host: bool

    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        """The item size and the shape of the entry's array."""

    def casts(self, entry: Entry) -> bool:
        """Whether `load` changes its dtype."""

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[Array]:
        """Read whole tensors into new arrays, checked."""

    def allocate(self, entries: Sequence[Entry], path: str) -> list[Array]:
        """Arrays in host memory, of the entries' own dtypes."""

    def place(self, array: Array) -> Array:
        """Move one of those to the device."""

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> Array:
        """An array of the entry's dtype, which takes over these bytes."""

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        """Pack the items that lie in `source` at these strides, in bytes, into all of `into`."""
