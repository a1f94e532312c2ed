"""Gathering many ranges of a file into a few requests."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from .._native import File, crc32_combine, open_discarding
from .._types import Memory
from .progress import reporting
from .whole_file import wait_or_cancel
from .window import Window

_Item = TypeVar("_Item")


class Checksum:
    """The CRC-32 of pieces that come in order."""

    value = 0

    def add(self, crc: int, size: int) -> None:
        self.value = crc32_combine(self.value, crc, size) if self.value else crc


class Batcher(Window):
    """A window over one file, whose next batch is gathered a range at a time."""

    def __init__(
        self, file: File, depth: int, *, writes: bool = False, counted: bool = True
    ) -> None:
        super().__init__(depth, counted=counted)
        self._plain = file.write_many if writes else file.read_many
        self._checksummed = file._write_checksummed if writes else file._read_checksummed
        self._begin()

    def _begin(self) -> None:
        self.pairs: list[tuple[Memory, int]] = []
        self.size = 0
        self.held = 0  # The part of `size` in memory that only the batch keeps alive.
        self._checksums = new_checksums(0)
        self._is_checked = False
        self._actions: list[Callable[[], object]] = []

    def append(
        self, memory: Memory, offset: int, size: int, checksum: Checksum | None, held: bool = False
    ) -> None:
        """The range's CRC is added to `checksum` when its batch is retired."""
        if checksum:
            found, index = self._checksums, len(self.pairs)
            self._actions.append(lambda: checksum.add(found[index], size))
            self._is_checked = True
        self.pairs.append((memory, offset))
        self.size += size
        self.held += size * held

    def then(self, action: Callable[[], object]) -> None:
        if self.pairs:
            self._actions.append(action)
        else:
            super().then(action)

    def submit(self) -> None:
        pairs, found, is_checked = self.pairs, self._checksums, self._is_checked
        actions = self._actions
        self._begin()
        if is_checked:
            found.extend(new_checksums(len(pairs)))
            self.add([self._checksummed(pairs, found)], then=actions)
        elif pairs:
            self.add([self._plain(pairs)], then=actions)

    def drain(self) -> None:
        self.submit()
        super().drain()


def in_groups(
    items: Iterable[_Item],
    size_of: Callable[[_Item], int],
    most_bytes: int,
    most_items: float = math.inf,
) -> Iterator[list[_Item]]:
    """Runs of items within both limits. A larger item stands alone."""
    group: list[_Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and (total + size > most_bytes or len(group) == most_items):
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def new_checksums(count: int) -> array[int]:
    return array("I", bytes(4 * count))


def read_checksummed(file: File, pairs: Sequence[tuple[Memory, int]]) -> array[int]:
    """Fill each (memory, offset) in one request, and give the CRC-32 of each."""
    checksums = new_checksums(len(pairs))
    wait_or_cancel(file._read_checksummed(pairs, checksums))
    return checksums


def write_checksummed(file: File, pairs: Sequence[tuple[Memory, int]]) -> array[int]:
    """Write each (memory, offset) in one request, and give the CRC-32 of each."""
    checksums = new_checksums(len(pairs))
    wait_or_cancel(file._write_checksummed(pairs, checksums))
    return checksums


def checksums_ahead(file: File, sources: Sequence[Memory], sizes: Sequence[int]) -> array[int]:
    """The CRC-32s that writing would give, for a file in which they have to precede the bytes."""
    offsets = accumulate(sizes, initial=0)
    with reporting(None), open_discarding(file._name) as nowhere:
        return write_checksummed(nowhere, list(zip(sources, offsets, strict=False)))


def read_bytes(file: File, offset: int, size: int) -> bytearray:
    """Read a range whose size the caller has checked against the file's."""
    data = bytearray(size)
    wait_or_cancel(file.read(data, offset))
    return data
