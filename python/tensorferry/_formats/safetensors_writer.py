"""Writing a safetensors file, whole tensors at a time or in pieces."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from .._native import Engine, crc32_combine, open_replacement
from .._progress import expect
from .._whole_file import wait_or_cancel
from .batch import write_checksummed
from .safetensors_header import Draft, Spec

if TYPE_CHECKING:
    from .._native import _Path


class SafetensorsWriter:
    """A context manager. The file takes the path's place if the block ends with all written."""

    def __init__(
        self,
        path: _Path,
        specs: Iterable[Spec],
        metadata: Mapping[str, str] | None = None,
        *,
        implied_metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        engine: Engine | None = None,
    ) -> None:
        self._draft = Draft(specs, metadata, implied_metadata)
        self.entries = {entry.name: entry for entry in self._draft.entries}
        if len(self.entries) != len(self._draft.entries):
            raise ValueError("two tensors have the same name")
        self._written = dict.fromkeys(self.entries, 0)
        self._checksums = dict.fromkeys(self.entries, 0)
        self._is_whole = True
        expect(lambda: sum(entry.size for entry in self._draft.entries))
        self._file = open_replacement(path, durable=durable, engine=engine)

    def write(self, pieces: Sequence[tuple[str, Any]]) -> None:
        """Write each (name, memory) as the next bytes of that tensor, all in one request."""
        was_whole, self._is_whole = self._is_whole, False
        pairs, sizes = [], []
        for name, piece in pieces:
            entry, written = self.entries[name], self._written[name]
            size = piece.nbytes if hasattr(piece, "nbytes") else memoryview(piece).nbytes
            if written + size > entry.size:
                raise ValueError(f"tensor {name!r} has only {entry.size:,} bytes")
            self._written[name] = written + size
            pairs.append((piece, entry.offset + written))
            sizes.append(size)
        checksums = write_checksummed(self._file, pairs)
        for (name, _), size, checksum in zip(pieces, sizes, checksums, strict=True):
            before = self._checksums[name]
            self._checksums[name] = crc32_combine(before, checksum, size) if before else checksum
        self._is_whole = was_whole

    def _write_header(self) -> None:
        if not self._is_whole:
            raise ValueError("the file can't be finished after a write has failed")
        for entry, written in zip(self._draft.entries, self._written.values(), strict=True):
            if written != entry.size:
                raise ValueError(f"tensor {entry.name!r} got {written:,} of {entry.size:,} bytes")
        wait_or_cancel(self._file.write(self._draft.finish(list(self._checksums.values()))))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._file.__exit__(kind, error, traceback)
            return
        with self._file:
            self._write_header()
