"""Filling tensors from parts of stored ones, through a few requests in flight."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._formats.zip.reader import Archive
from .._io.batch import new_checksums
from .._io.window import Window
from .._native import File, crc32, crc32_combine, empty
from .._torch_memory import engine_reaches
from ._item_pickle import Stored

if TYPE_CHECKING:
    from .._native import _Memory

_BATCH_BYTES = 64 << 20
_BATCHES_IN_FLIGHT = 2
# What can't be read in place (a cast, or columns of a chunk) passes through slabs this large.
_SLAB_BYTES = 8 << 20


class _Batch:
    def __init__(self) -> None:
        self.pairs: list[tuple[_Memory, int]] = []
        self.checksums = new_checksums(0)
        self.size = self.slab_size = 0
        self.afterwards: list[Callable[[], object]] = []


class Filler:
    """Work is done in the order given, by `drain` at the latest."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._batch = _Batch()
        self._window = Window(_BATCHES_IN_FLIGHT)
        self._targets: set[int] = set()  # The addresses being filled.

    def fill(self, target: Tensor, archive: Archive, stored: Stored, corner: Sequence[int]) -> None:
        """Copy the part of a stored tensor that starts at `corner` and has the target's shape."""
        if not target.numel():
            return
        record, item_size = archive.record(stored.record), stored.dtype.itemsize
        first = stored.offset + sum(i * n for i, n in zip(corner, stored.strides, strict=False))
        start, span = first * item_size, _span(target.shape, stored.strides) * item_size
        if start + span > record.size:
            raise archive.extent.damaged(f"record {record.name!r} is too short for its tensor")
        if target.data_ptr() in self._targets:  # Tied weights.
            self.drain()

        data_offset = archive.data_offset(record)
        if (held := archive.extent.holds(data_offset, record.size)) is not None:
            if not record.matches(crc32(held)):
                raise archive.mismatch(record)
            _copy(target, held[start : start + span], stored.dtype, stored.strides)
            return

        # From here on, axes go from the widest stride to the narrowest.
        axes = sorted(range(target.dim()), key=lambda axis: -stored.strides[axis])
        view, strides = target.permute(axes), [stored.strides[axis] for axis in axes]
        is_one_run = _is_row_major(view.shape, strides)
        self._targets.add(target.data_ptr())
        crc = 0

        def count(piece_crc: int, size: int) -> None:
            nonlocal crc
            crc = crc32_combine(crc, piece_crc, size)

        def check() -> None:
            if not record.matches(crc):
                raise archive.mismatch(record)

        if is_one_run and target.dtype == stored.dtype and engine_reaches(target.device):
            self._read(view, span, data_offset + start, count)
        else:
            for part, at, steps in _slabs(view, first, strides, _SLAB_BYTES // item_size):
                self._read_through_slab(
                    part, stored.dtype, steps, data_offset + at * item_size, count
                )
        if is_one_run and span == record.size:
            self.then(check)

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` once all the work before it is done."""
        if self._batch.pairs:
            self._batch.afterwards.append(action)
        else:
            self._window.then(action)

    def drain(self) -> None:
        self._submit()
        self._window.drain()
        self._targets.clear()

    def close(self) -> None:
        """Abandon what is left. Nothing touches a target after this."""
        self._window.cancel()

    def _read_through_slab(
        self,
        part: Tensor,
        dtype: torch.dtype,
        strides: Sequence[int],
        offset: int,
        count: Callable[[int, int], None],
    ) -> None:
        size = _span(part.shape, strides) * dtype.itemsize
        slab = memoryview(empty(size))

        def arrived(crc: int, size: int) -> None:
            count(crc, size)
            _copy(part, slab, dtype, strides)

        self._batch.slab_size += size
        self._read(slab, size, offset, arrived)

    def _read(
        self, into: _Memory, size: int, offset: int, arrived: Callable[[int, int], None]
    ) -> None:
        batch = self._batch
        checksums, index = batch.checksums, len(batch.pairs)
        batch.pairs.append((into, offset))
        checksums.append(0)
        batch.afterwards.append(lambda: arrived(checksums[index], size))
        batch.size += size
        if batch.size >= _BATCH_BYTES or batch.slab_size >= _SLAB_BYTES // 2:
            self._submit()

    def _submit(self) -> None:
        batch, self._batch = self._batch, _Batch()
        if batch.pairs:
            request = self._file._read_checksummed(batch.pairs, batch.checksums)
            self._window.add([request], then=batch.afterwards)


def _copy(target: Tensor, data: memoryview, dtype: torch.dtype, strides: Sequence[int]) -> None:
    source = torch.frombuffer(data, dtype=dtype)
    if source.data_ptr() % dtype.itemsize:  # torch's writer leaves items unaligned.
        source = torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype)
    target.copy_(source.as_strided(target.shape, strides))


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Items from a tensor's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for n, stride in zip(reversed(shape), reversed(strides), strict=True):
        if n != 1 and stride != expected:
            return False
        expected *= n
    return True


def _slabs(
    target: Tensor, first: int, strides: Sequence[int], most: int
) -> Iterator[tuple[Tensor, int, Sequence[int]]]:
    """Cut a target into parts that span at most `most` stored items, each with its first item."""
    if _span(target.shape, strides) <= most:
        yield target, first, strides
    elif (row := _span(target.shape[1:], strides[1:])) > most:
        for index in range(len(target)):
            yield from _slabs(target[index], first + index * strides[0], strides[1:], most)
    else:
        rows = 1 + (most - row) // strides[0]
        for index in range(0, len(target), rows):
            yield target[index : index + rows], first + index * strides[0], strides
