"""Reading a safetensors file into memory that the caller provides."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Self

from ..._errors import ChecksumError, FormatError
from ..._io.batch import read_bytes, read_checksummed
from ..._io.scan import checksum_ranges
from ..._io.whole_file import wait_or_cancel
from ..._native import Engine, File
from ..._types import AnyPath, Memory
from ..kinds import HEAD_BYTES, Kind, identify, shown, wrong_kind
from .header import LENGTH_BYTES, MOST_HEADER_BYTES, Entry, Header, parse


class SafetensorsReader:
    """An open file whose header has been checked. `entries` is in the order of the data."""

    def __init__(self, path: AnyPath, *, engine: Engine | None = None) -> None:
        self.path = os.fsdecode(path)
        self.file = File(path, engine=engine)
        try:
            header = _read_header(self.file, self.path)
        except BaseException:
            self.file.close()
            raise
        self.entries = {entry.name: entry for entry in header.entries}
        self.metadata = header.metadata
        self.checksums = (
            None
            if header.checksums is None
            else dict(zip(self.entries, header.checksums, strict=True))
        )

    def read(self, entries: Sequence[Entry], memory: Iterable[Memory]) -> None:
        """Fill memory of each entry's size, in one request, and check it."""
        pairs = [(into, entry.offset) for entry, into in zip(entries, memory, strict=True)]
        if self.checksums is None:
            wait_or_cancel(self.file.read_many(pairs))
        else:
            self._compare(entries, read_checksummed(self.file, pairs))

    def check(self) -> None:
        """Read every tensor in bounded memory, and compare its checksum if there is one."""
        entries = list(self.entries.values())
        ranges = [(entry.offset, entry.size) for entry in entries]
        self._compare(entries, checksum_ranges(self.file, ranges))

    def _compare(self, entries: Sequence[Entry], found: Sequence[int]) -> None:
        saved = self.checksums
        if saved is None:
            return
        bad = [e.name for e, crc in zip(entries, found, strict=True) if crc != saved[e.name]]
        if bad:
            others = f" (and so are {len(bad) - 1:,} more)" if len(bad) > 1 else ""
            raise ChecksumError(
                f"{self.path}: tensor {shown(bad[0])} is damaged{others}: "
                "it does not match its checksum"
            )

    def close(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _read_header(file: File, path: str) -> Header:
    size = file.size
    head = bytes(read_bytes(file, 0, min(size, HEAD_BYTES)))
    length = int.from_bytes(head[:LENGTH_BYTES], "little")
    opens_like_json = head[LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if opens_like_json and length <= min(size - LENGTH_BYTES, MOST_HEADER_BYTES):
        return parse(read_bytes(file, LENGTH_BYTES, length), size, path)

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
