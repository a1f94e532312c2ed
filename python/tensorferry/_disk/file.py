"""Storages that are ranges of an open file."""

from __future__ import annotations

from collections.abc import Sequence

from .._io.window import Window
from .._native import File
from .storage import Backing, Scratch, Span, write_spans
from .view import move_to_scratch


class FileBacking(Backing):
    """A storage's key is its offset in the file, which is never written."""

    def __init__(self, file: File, scratch: Scratch, *, counted: bool = True) -> None:
        """`counted` says whether its reads count as progress."""
        super().__init__(scratch, "a tensor in a file", "open the file again")
        self._file, self._counted = file, counted

    def read(self, spans: Sequence[Span], window: Window) -> None:
        pairs = [(memory, storage.key + offset) for storage, offset, memory in spans]
        window.add(map(self._file.read_many, [pairs]), counted=self._counted)

    def write(self, spans: Sequence[Span]) -> None:
        """An edited storage moves to the scratch space first."""
        move_to_scratch(list({span.storage for span in spans}))
        write_spans(spans)
