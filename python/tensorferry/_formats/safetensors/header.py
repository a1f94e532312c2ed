"""The header of a safetensors file, and the checksums in it. See docs/reference/formats.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._io.batch import read_bytes
from ..._io.memory import PAGE
from ..._native import File, header_length, parse_header

LENGTH_BYTES = 8

# A tensor's name, dtype and shape.
Spec = tuple[str, str, Sequence[int]]


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    offset: int  # From the start of the file.
    size: int


class Header(NamedTuple):
    entries: list[Entry]  # In the order that our saver was given, or else that of their data.
    metadata: dict[str, str] | None
    checksums: Sequence[int] | None  # One for each entry.


def read_header(file: File, path: str, check: bool = True) -> Header:
    """Without `check`, all checksums are ignored, the header's own too. Raises FormatError."""
    size = file.size
    head = read_bytes(file, 0, min(size, PAGE))  # Often all of the header.
    length = header_length(head, size, path)
    text = head[LENGTH_BYTES : LENGTH_BYTES + length]
    if len(text) < length:
        text = read_bytes(file, LENGTH_BYTES, length)
    return parse(text, size, path, check)


def parse(text: bytearray, file_size: int, path: str, check: bool = True) -> Header:
    """Check the header's JSON, which is overwritten, against itself and the file's size."""
    return Header(*parse_header(text, file_size, path, check, Entry))
