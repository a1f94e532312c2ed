"""Storages that are ranges of an open file."""

from __future__ import annotations

from collections.abc import Sequence

from .._io.whole_file import wait_or_cancel
from .._native import File
from .storage import Backing, Scratch, Span, transfer
from .view import move_to_scratch


class FileBacking(Backing):
    """A storage's key is its offset in the file, which is never written."""

    def __init__(self, file: File, scratch: Scratch) -> None:
        super().__init__(scratch, "a tensor in a file", "open the file again")
        self._file = file

    def read(self, spans: Sequence[Span]) -> None:
        pairs = [(memory, storage.key + offset) for storage, offset, memory in spans]
        wait_or_cancel(self._file.read_many(pairs))

    def write(self, spans: Sequence[Span]) -> None:
        """An edited storage moves to the scratch space first."""
        move_to_scratch(list({span.storage for span in spans}))
        transfer(spans, writing=True)
