"""Comparing the checksums of tensors that somebody else maps."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ..._io.scan import checksum_ranges
from .header import Entry
from .reader import SafetensorsReader, by_offset

# It reads ahead by a multiple of what the caller has asked for before.
_GROWTH = 4
_MOST_AHEAD = 256 << 20


class Checker:
    """Reads each tensor once, in bounded memory. Threads that race may both read one."""

    def __init__(self, reader: SafetensorsReader) -> None:
        self.reader = reader
        self._found: dict[str, int] = {}
        self._asked_bytes = 0
        self._in_order = sorted(reader.entries.values(), key=by_offset) if reader.checksums else []
        self._positions = {entry.name: at for at, entry in enumerate(self._in_order)}

    def check(self, names: Iterable[str]) -> None:
        """Raises ChecksumError only for these tensors, whichever others it has read."""
        if not self.reader.checksums:
            return
        wanted = sorted((self.reader.entries[name] for name in names), key=by_offset)
        if unread := [entry for entry in wanted if entry.name not in self._found]:
            if ahead := self._after(unread[-1]):
                with suppress(OSError, EOFError):  # The fault may be a neighbour's.
                    self._read(unread + ahead)
            self._read([entry for entry in unread if entry.name not in self._found])
        self._asked_bytes += sum(entry.size for entry in wanted)
        self.reader.compare(wanted, [self._found[entry.name] for entry in wanted])

    def _after(self, last: Entry) -> list[Entry]:
        room = min(_MOST_AHEAD, _GROWTH * self._asked_bytes)
        start = end = self._positions[last.name] + 1
        while end < len(self._in_order):
            entry = self._in_order[end]
            room -= entry.size
            if room < 0 or entry.name in self._found:
                break
            end += 1
        return self._in_order[start:end]

    def _read(self, entries: list[Entry]) -> None:
        if ranges := list(map(by_offset, entries)):
            found = checksum_ranges(self.reader.file_with(ranges), ranges)
            self._found.update(zip((entry.name for entry in entries), found, strict=True))
