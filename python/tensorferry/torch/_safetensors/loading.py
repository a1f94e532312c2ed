"""torch's side of loading safetensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..._formats.safetensors.header import Entry
from ..._formats.safetensors.reader import SafetensorsReader
from ..._io.batch import in_groups
from ..._torch_memory import engine_reaches
from .._tensors import CPU, empty_tensors, tensor_over
from .dtypes import DTYPES, describe

Device = str | int | torch.device | None

_MOST_BOUNCED_BYTES = 32 << 20
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Torch:
    """The Framework that loads tensors on to one device."""

    def __init__(self, device: Device) -> None:
        self._device = CPU if device is None else torch.device(device)

    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        dtype, shape = describe(entry, path)
        return dtype.itemsize, shape

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[Tensor]:
        if engine_reaches(self._device):
            return _read(reader, entries, self._device)
        groups = in_groups(entries, lambda entry: entry.size, _MOST_BOUNCED_BYTES)
        return [t.to(self._device) for group in groups for t in _read(reader, group, CPU)]

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> Tensor:
        if not memory:
            return torch.empty(shape, dtype=DTYPES[entry.dtype], device=self._device)
        return tensor_over(memory, DTYPES[entry.dtype], shape).to(self._device)

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        raw = _RAW[len(into) // prod(shape)]
        steps = [stride // raw.itemsize for stride in strides]
        items = torch.frombuffer(source, dtype=raw).as_strided(shape, steps)
        tensor_over(into, raw, shape).copy_(items)


def _read(reader: SafetensorsReader, entries: Sequence[Entry], on: torch.device) -> list[Tensor]:
    tensors = empty_tensors([(*describe(e, reader.path), e.offset) for e in entries], on)
    reader.read(entries, tensors)
    return tensors
