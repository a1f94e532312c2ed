"""Filling tensors from parts of stored ones, through a few requests in flight."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._formats.zip.reader import Archive
from .._io.batch import Batcher, Checksum
from .._io.strides import cut, dense_strides, spanned_items
from .._native import File, crc32, empty
from .._torch_memory import engine_reaches
from ._item_pickle import RecordView

_BATCH_BYTES = 64 << 20
_BATCHES_IN_FLIGHT = 2
# What can't be read in place (a cast, or columns of a chunk) passes through buffers this large.
_BOUNCE_BYTES = 8 << 20


class Filler(Batcher):
    """Work is done in the order given, by `drain` at the latest."""

    def __init__(self, file: File) -> None:
        super().__init__(file, _BATCHES_IN_FLIGHT)
        self._targets: set[int] = set()  # The addresses being filled.

    def fill(
        self, target: Tensor, archive: Archive, stored: RecordView, corner: Sequence[int]
    ) -> None:
        """Copy the part of a stored tensor that starts at `corner` and has the target's shape."""
        if not target.numel():
            return
        record, item_size = archive.record(stored.record), stored.dtype.itemsize
        first = stored.offset + sum(i * n for i, n in zip(corner, stored.strides, strict=False))
        start, span = first * item_size, spanned_items(target.shape, stored.strides) * item_size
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
        steps = zip(view.shape, strides, dense_strides(view.shape), strict=True)
        is_one_run = all(n == 1 or stride == dense for n, stride, dense in steps)
        self._targets.add(target.data_ptr())
        start, checksum = data_offset + start, Checksum()

        def check() -> None:
            if not record.matches(checksum.value):
                raise archive.mismatch(record)

        if is_one_run and target.dtype == stored.dtype and engine_reaches(target.device):
            self.append(view, start, span, checksum)
            self._submit_if_full()
        else:
            for index in cut(view.shape, _BOUNCE_BYTES // item_size, strides):
                part = view[index]
                skipped = sum(map(operator.mul, (each.start for each in index), strides))
                buffer = memoryview(empty(spanned_items(part.shape, strides) * item_size))
                self.append(buffer, start + skipped * item_size, len(buffer), checksum, held=True)
                self.then(partial(_copy, part, buffer, stored.dtype, strides))
                self._submit_if_full()
        if is_one_run and span == record.size:
            self.then(check)

    def drain(self) -> None:
        super().drain()
        self._targets.clear()

    def _submit_if_full(self) -> None:
        if self.size >= _BATCH_BYTES or self.held >= _BOUNCE_BYTES // 2:
            self.submit()


def _copy(target: Tensor, data: memoryview, dtype: torch.dtype, strides: Sequence[int]) -> None:
    source = torch.frombuffer(data, dtype=dtype)
    if source.data_ptr() % dtype.itemsize:  # torch's writer leaves items unaligned.
        source = torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype)
    target.copy_(source.as_strided(target.shape, strides))
