"""Blocking transfers that file formats are built from."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from .._native import File, open_discarding
from .progress import reporting
from .whole_file import wait_or_cancel

if TYPE_CHECKING:
    from .._native import _Memory


def new_checksums(count: int) -> array[int]:
    return array("I", bytes(4 * count))


def read_checksummed(file: File, pairs: Sequence[tuple[_Memory, int]]) -> array[int]:
    """Fill each (memory, offset) in one request, and give the CRC-32 of each."""
    checksums = new_checksums(len(pairs))
    wait_or_cancel(file._read_checksummed(pairs, checksums))
    return checksums


def write_checksummed(file: File, pairs: Sequence[tuple[_Memory, int]]) -> array[int]:
    """Write each (memory, offset) in one request, and give the CRC-32 of each."""
    checksums = new_checksums(len(pairs))
    wait_or_cancel(file._write_checksummed(pairs, checksums))
    return checksums


def checksums_ahead(file: File, sources: Sequence[_Memory], sizes: Sequence[int]) -> array[int]:
    """The CRC-32s that writing would give, for a file in which they have to precede the bytes."""
    offsets = accumulate(sizes, initial=0)
    with reporting(None), open_discarding(file._name) as nowhere:
        return write_checksummed(nowhere, list(zip(sources, offsets, strict=False)))


def read_bytes(file: File, offset: int, size: int) -> bytearray:
    """Read a range whose size the caller has checked against the file's."""
    data = bytearray(size)
    wait_or_cancel(file.read(data, offset))
    return data
