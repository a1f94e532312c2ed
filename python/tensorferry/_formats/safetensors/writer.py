"""Writing a safetensors file, whole tensors at a time or in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from ..._io.batch import checksums_ahead, write_checksummed
from ..._io.progress import expect
from ..._io.whole_file import wait_or_cancel
from ..._native import Engine, crc32_combine, open_replacement
from ..._types import AnyPath
from .header import Draft, Spec


class SafetensorsWriter:
    """A context manager. The file takes the path's place if the block ends with all written."""

    def __init__(
        self,
        path: AnyPath,
        specs: Iterable[Spec],
        metadata: Mapping[str, str] | None = None,
        *,
        implied_metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        atomic: bool | None = None,
        follow: bool = False,
        engine: Engine | None = None,
    ) -> None:
        self._metadata = metadata, implied_metadata
        self._lay_out(Draft(specs, *self._metadata))
        if len(self.entries) != len(self._draft.entries):
            raise ValueError("two tensors have the same name")
        self._is_whole = True
        self._arrived: dict[str, None] | None = None  # Set while only checksums are taken.
        self._promised: dict[str, int] | None = None  # Those in a header that went first.
        expect(lambda: sum(entry.size for entry in self._draft.entries))
        self._file = open_replacement(
            path, durable=durable, atomic=atomic, follow=follow, engine=engine
        )

    def fill(self, produce: Callable[[], object]) -> None:
        """Call `produce`, which gives `write` every tensor, each one's pieces in a row.

        Where the file takes its bytes only in order, the header must go first. Then `produce` is
        called twice, first for the checksums, and the tensors lie in the order that it gives.
        """
        if self._file._in_order:
            self._arrived = {}
            produce()
            self._require_all()
            arrived, self._arrived, self._promised = self._arrived, None, self._checksums
            entries = self._draft.entries
            if list(arrived) != [entry.name for entry in entries if entry.size]:
                entries = [e for e in entries if not e.size] + [self.entries[n] for n in arrived]
            specs = [(entry.name, entry.dtype, entry.shape) for entry in entries]
            self._lay_out(Draft(specs, *self._metadata, keep_order=True))
            self._write_header(self._promised)
        produce()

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
        if self._arrived is None:
            checksums = write_checksummed(self._file, pairs)
        else:
            checksums = checksums_ahead(self._file, [piece for _, piece in pieces], sizes)
            self._arrived.update((name, None) for name, _ in pieces if self.entries[name].size)
        for (name, _), size, checksum in zip(pieces, sizes, checksums, strict=True):
            before = self._checksums[name]
            self._checksums[name] = crc32_combine(before, checksum, size) if before else checksum
        self._is_whole = was_whole

    def _lay_out(self, draft: Draft) -> None:
        self._draft = draft
        self.entries = {entry.name: entry for entry in draft.entries}  # In the file's order.
        self._written = dict.fromkeys(self.entries, 0)
        self._checksums = dict.fromkeys(self.entries, 0)

    def _require_all(self) -> None:
        if not self._is_whole:
            raise ValueError("the file can't be finished after a write has failed")
        for entry, written in zip(self._draft.entries, self._written.values(), strict=True):
            if written != entry.size:
                raise ValueError(f"tensor {entry.name!r} got {written:,} of {entry.size:,} bytes")

    def _write_header(self, checksums: Mapping[str, int]) -> None:
        header = self._draft.finish([checksums[name] for name in self.entries])
        wait_or_cancel(self._file.write(header))

    def _finish(self) -> None:
        self._require_all()
        if self._promised is None:
            self._write_header(self._checksums)
            return
        for name, checksum in self._checksums.items():
            if checksum != self._promised[name]:
                raise RuntimeError(
                    f"{self._file._name!r}: tensor {name!r} changed while it was being saved; "
                    "leave it alone until the save returns, or use async_save"
                )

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
            self._finish()
