"""The row-major bytes of stored tensors, cast, in the batches that the writer takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from .._formats.contents import StoredTensor
from .._formats.safetensors.dtypes import BITS
from .._native import cast_items, copy_items, empty
from .pieces import PieceReader, is_in_order, pieces_of

_CAST_BYTES = 32 << 20
_STEP_BYTES = 4 << 20  # The widest cast of this much fills the buffer.


class Stream:
    """Only a tensor that is stored out of order, such as a transposed one, is ever held whole."""

    def __init__(self, tensors: Sequence[StoredTensor], dtypes: Sequence[str]) -> None:
        self.overflows: Counter[int] = Counter()  # By tensor: finite values that became infinite.
        self._tensors, self._dtypes = tensors, dtypes
        self._is_in_order = list(map(is_in_order, tensors))
        held = [t.size for t, flag in zip(tensors, self._is_in_order, strict=True) if not flag]
        self._whole = memoryview(empty(max(held, default=0)))
        self._reader = PieceReader()
        self._cast_buffer = memoryview(empty(_CAST_BYTES))
        self._cast_used = 0
        self._batch: list[memoryview] = []

    def produce(self, numbers: Sequence[int]) -> Iterator[list[memoryview]]:
        """Each batch has to be finished with before the next is asked for."""
        for number in numbers:  # They may be asked for twice.
            del self.overflows[number]
        pieces = (piece for n in numbers for piece in pieces_of(n, self._tensors[n]))
        with closing(self._reader.read(pieces)) as groups:
            for group in groups:
                for piece, data in group:
                    if self._is_in_order[piece.number]:
                        yield from self._add(piece.number, data)
                        continue
                    into, chunk = self._whole[piece.place :], piece.chunk
                    layout = (piece.strides, piece.shape, chunk.item_size, chunk.sign_bytes)
                    copy_items(into, piece.steps, data, *layout)
                    if piece.ends_tensor:
                        whole = self._whole[: self._tensors[piece.number].size]
                        yield from self._add(piece.number, whole)
                        yield self._take_batch()
                yield self._take_batch()

    def _add(self, number: int, data: memoryview) -> Iterator[list[memoryview]]:
        """Gives the batch so far whenever there is no room for more."""
        stored, wanted = self._tensors[number].dtype, self._dtypes[number]
        if stored == wanted:
            self._batch.append(data)
            return
        for start in range(0, len(data), _STEP_BYTES):
            part = data[start : start + _STEP_BYTES]
            size = len(part) * BITS[wanted] // BITS[stored]
            if self._cast_used + size > _CAST_BYTES:
                yield self._take_batch()
            into = self._cast_buffer[self._cast_used : self._cast_used + size]
            if overflows := cast_items(into, wanted, part, stored):
                self.overflows[number] += overflows
            self._batch.append(into)
            self._cast_used += size

    def _take_batch(self) -> list[memoryview]:
        batch, self._batch, self._cast_used = self._batch, [], 0
        return batch
