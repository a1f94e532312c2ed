"""The header of a safetensors file, and the checksums in it. See docs/reference/formats.md."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from json.encoder import encode_basestring as quote
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from ..._errors import ChecksumError, FormatError
from ..._io.batch import read_bytes
from ..._io.memory import PAGE
from ..._native import File, crc32
from ..kinds import HEAD_BYTES, Kind, identify, shown, wrong_kind
from .dtypes import BITS

LENGTH_BYTES = 8
MOST_HEADER_BYTES = 100_000_000
MOST_DIMENSIONS = 64
CHECKSUM_KEY = "tensorferry.crc32"

_METADATA = "__metadata__"
_MOST_BITS = 8 << 62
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
    """Without `check`, all checksums are ignored, the header's own too."""
    size = file.size
    head = bytes(read_bytes(file, 0, min(size, HEAD_BYTES)))
    length = int.from_bytes(head[:LENGTH_BYTES], "little")
    opens_like_json = head[LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if opens_like_json and length <= min(size - LENGTH_BYTES, MOST_HEADER_BYTES):
        return parse(read_bytes(file, LENGTH_BYTES, length), size, path, check)

    kind = identify(head)
    if kind not in (Kind.SAFETENSORS, Kind.UNKNOWN):
        raise wrong_kind(path, kind, "a safetensors file")
    if size < LENGTH_BYTES:
        problem = f"the file is truncated: {size} bytes are too few for a safetensors file"
    elif not opens_like_json:
        problem = f"not a safetensors file, or a damaged one: it starts with {head[:16]!r}"
    elif length > MOST_HEADER_BYTES:
        problem = f"the header length, {length:,}, is past the limit of {MOST_HEADER_BYTES:,} bytes"
    else:
        problem = f"the file is truncated: it has {size:,} bytes, and a header length of {length:,}"
    raise FormatError(f"{path}: {problem}")


def parse(text: bytes | bytearray, file_size: int, path: str, check: bool = True) -> Header:
    """Check the header's JSON against itself and the file's size. Raises FormatError."""
    is_ours = check and _check_own_checksum(text, path)
    try:
        table = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the safetensors header is not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise FormatError(f"{path}: the safetensors header is not a JSON object")

    metadata = table.pop(_METADATA, None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    ):
        raise FormatError(f"{path}: {_METADATA} must map strings to strings")
    start = LENGTH_BYTES + len(text)
    entries = [_parse_entry(name, fields, start, path) for name, fields in table.items()]
    entries.sort(key=itemgetter(3, 4))
    _check_coverage(entries, start, file_size, path)

    if not metadata or CHECKSUM_KEY not in metadata:
        return Header(entries, metadata, None)
    value = metadata.pop(CHECKSUM_KEY)
    if not is_ours:
        return Header(entries, metadata or None, None)
    try:
        _, _, _, has_metadata, digits = value.split(":")
        checksums = struct.unpack(f">{len(entries)}I", bytes.fromhex(digits))
    except (ValueError, struct.error):
        raise FormatError(f"{path}: {CHECKSUM_KEY} has no checksum for each tensor") from None
    return Header(entries, metadata if has_metadata == "1" else None, checksums)


def _check_own_checksum(text: bytes | bytearray, path: str) -> bool:
    """Whether we wrote this header, and not a tool that copied its metadata."""
    opening = _opening(len(text))
    if not (text.startswith(opening) and text.endswith(_LEAST_PADDING)):
        return False
    rest = len(opening) + _HEX_DIGITS
    if text[len(opening) : rest] != b"%08x" % crc32(memoryview(text)[rest:]):
        raise ChecksumError(f"{path}: the header is damaged: it does not match its checksum")
    return True


def _parse_entry(name: str, fields: Any, start: int, path: str) -> Entry:
    def refuse(problem: str) -> FormatError:
        return FormatError(f"{path}: tensor {shown(name)} {problem}")

    try:
        dtype, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise refuse("needs a dtype, a shape and two data_offsets") from None
    if type(dtype) is not str or dtype not in BITS:
        raise refuse(f"has the unknown dtype {shown(dtype)}")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end <= _MOST_BITS:
        raise refuse(f"has the invalid data_offsets {shown([begin, end])}")
    if type(shape) is not list or len(shape) > MOST_DIMENSIONS:
        raise refuse(f"needs a shape that is a list of up to {MOST_DIMENSIONS} sizes")
    # Zeros are left out, since frameworks overflow on the other sizes of an empty tensor too.
    bits = BITS[dtype]
    for length in shape:
        if type(length) is not int or length < 0:
            raise refuse(f"has the invalid shape {shown(shape)}")
        bits *= length or 1
        if bits > _MOST_BITS:
            raise refuse(f"has the shape {shown(shape)}, which is past the limit of 2^62 bytes")
    if (0 if 0 in shape else bits) != 8 * (end - begin):
        raise refuse(f"has {end - begin:,} bytes, which is wrong for {dtype} of shape {shape}")
    return Entry(name, dtype, shape, start + begin, end - begin)


def _check_coverage(entries: Sequence[Entry], start: int, file_size: int, path: str) -> None:
    end = start
    for name, _, _, offset, size in entries:
        if offset != end:
            problem = "overlaps another" if offset < end else "has unused bytes before it"
            raise FormatError(f"{path}: tensor {shown(name)} {problem}")
        end += size
    if end != file_size:
        problem = "is truncated" if file_size < end else "has trailing bytes"
        raise FormatError(
            f"{path}: the file {problem}: it has {file_size:,} bytes, "
            f"and its header describes {end:,}"
        )
