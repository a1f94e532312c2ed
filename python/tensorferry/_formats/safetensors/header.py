"""The header of a safetensors file, and the checksums in it. See docs/reference/formats.md."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from json.encoder import encode_basestring as quote
from math import prod
from typing import NamedTuple

from ..._io.batch import read_bytes
from ..._io.memory import PAGE
from ..._native import File, crc32, header_length, parse_header
from ..kinds import shown
from .dtypes import BITS

LENGTH_BYTES = 8
MOST_HEADER_BYTES = 100_000_000
MOST_DIMENSIONS = 64
CHECKSUM_KEY = "tensorferry.crc32"

_METADATA = "__metadata__"
# Other writers pad by less, which tells their files from ours when they copy our metadata.
_LEAST_PADDING = b" " * 16
_HEX_DIGITS = 8

# A tensor's name, dtype and shape.
Spec = tuple[str, str, Sequence[int]]


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    offset: int  # From the start of the file.
    size: int


class Header(NamedTuple):
    entries: list[Entry]  # In the order of their data.
    metadata: dict[str, str] | None
    checksums: Sequence[int] | None  # One for each entry.


def _opening(length: int) -> bytes:
    """How a header starts if its checksums count. The CRC of the rest of it comes next."""
    return f'{{"{_METADATA}":{{"{CHECKSUM_KEY}":"1:{length:09}:'.encode()


class Draft:
    """The layout of a new file, whose header has a known size before any checksum is known."""

    def __init__(
        self,
        specs: Iterable[Spec],
        metadata: Mapping[str, str] | None,
        implied_metadata: Mapping[str, str] | None = None,
        *,
        keep_order: bool = False,
    ) -> None:
        """`implied_metadata` stands in for None, for other readers. Ours still gives None."""
        self._has_metadata = metadata is not None
        notes = _format_metadata((implied_metadata or {}) if metadata is None else metadata)
        # The widest first, so that every tensor is aligned for its dtype.
        ordered = list(specs) if keep_order else sorted(specs, key=lambda spec: -BITS[spec[1]])
        ranges, table = _format_table(ordered)
        try:
            self._tail = f'"{notes}}}{table}}}'.encode()
        except UnicodeEncodeError as error:
            text = error.object[max(0, error.start - 40) : error.end + 40]
            raise ValueError(f"names and metadata must be valid Unicode, unlike {text!r}") from None

        used = len(_opening(0)) + _HEX_DIGITS * (1 + len(ordered)) + len(":0:") + len(self._tail)
        start = -(-(LENGTH_BYTES + used + len(_LEAST_PADDING)) // PAGE) * PAGE
        self._length = start - LENGTH_BYTES
        self._padding = self._length - used
        if self._length > MOST_HEADER_BYTES:
            raise ValueError(
                f"the names and metadata need a header of {self._length:,} bytes, "
                f"and safetensors allows {MOST_HEADER_BYTES:,}"
            )
        self.entries = [
            Entry(name, dtype, shape, start + begin, size)
            for (name, dtype, shape), (begin, size) in zip(ordered, ranges, strict=True)
        ]

    def finish(self, checksums: Sequence[int]) -> bytes:
        """Everything before the data, given a checksum for each entry."""
        digits = struct.pack(f">{len(self.entries)}I", *checksums).hex()
        rest = f":{self._has_metadata:d}:{digits}".encode() + self._tail + b" " * self._padding
        length = self._length.to_bytes(LENGTH_BYTES, "little")
        return b"%b%b%08x%b" % (length, _opening(self._length), crc32(rest), rest)


def _format_metadata(metadata: Mapping[str, str]) -> str:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict or None, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map str to str, not {shown(key)} to {shown(value)}")
    return "".join(f",{quote(k)}:{quote(v)}" for k, v in metadata.items() if k != CHECKSUM_KEY)


def _format_table(specs: Sequence[Spec]) -> tuple[list[tuple[int, int]], str]:
    """Each tensor's (begin, size) within the data, and the JSON that says so."""
    ranges, lines = [], []
    begin = 0
    for name, dtype, shape in specs:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {shown(name)}")
        if name == _METADATA:
            raise ValueError(f"safetensors reserves the name {_METADATA!r}")
        if len(shape) > MOST_DIMENSIONS:
            raise ValueError(f"tensor {name!r} has more than {MOST_DIMENSIONS} dimensions")
        size, spare_bits = divmod(prod(shape) * BITS[dtype], 8)
        if spare_bits:
            raise ValueError(f"tensor {name!r} does not fill a whole number of bytes")
        lines.append(
            f',{quote(name)}:{{"dtype":"{dtype}","shape":[{",".join(map(str, shape))}],'
            f'"data_offsets":[{begin},{begin + size}]}}'
        )
        ranges.append((begin, size))
        begin += size
    return ranges, "".join(lines)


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
