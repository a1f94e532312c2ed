"""The route of safetensors' load, which takes a file's bytes. We only compare the checksums.

transformers reads whole files this way with disable_mmap, and on a mounted bucket.
"""

from __future__ import annotations

from typing import Any

from .._errors import SAFETENSOR_ERROR, ChecksumError, FormatError, LoadErrors
from .._formats.kinds import shown
from .._formats.safetensors.header import LENGTH_BYTES, Header, parse
from .._native import crc32, header_length
from .routes import Declined

_LABEL = "safetensors data"


def load(original: Any, /, data: Any) -> Any:
    if not isinstance(data, bytes):
        raise Declined(f"a {type(data).__name__} is not bytes")
    try:
        _header(data, check=False)
    except FormatError as error:
        raise Declined(error) from None
    with LoadErrors(SAFETENSOR_ERROR, has_check=False):
        entries, _, checksums = _header(data, check=True)
        if checksums is None:
            raise Declined("the bytes have no checksums")
        for entry, saved in zip(entries, checksums, strict=True):
            if crc32(memoryview(data)[entry.offset : entry.offset + entry.size]) != saved:
                problem = f"tensor {shown(entry.name)} is damaged: it does not match its checksum"
                raise ChecksumError(f"{_LABEL}: {problem}")
    return original(data)


def _header(data: bytes, *, check: bool) -> Header:
    end = LENGTH_BYTES + header_length(data, len(data), _LABEL)
    return parse(bytearray(data[LENGTH_BYTES:end]), len(data), _LABEL, check)
