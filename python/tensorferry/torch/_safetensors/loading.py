"""torch's side of loading safetensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from ..._formats.safetensors.header import Entry
from ..._formats.safetensors.loading import load_split
from ..._formats.safetensors.reader import SafetensorsReader
from ..._io.batch import in_groups
from ..._io.memory import SMALLEST_LARGE
from ..._torch_memory import engine_reaches
from .._tensors import CPU, empty_tensors, tensor_over
from .dtypes import DTYPES, describe

Device = str | int | torch.device | None

_MOST_BOUNCED_BYTES = 32 << 20
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Packed pairs have another shape in torch, and no arithmetic.
_AS_STORED = {code: dtype for code, dtype in DTYPES.items() if code != "F4"}
_CASTABLE = {code for code, dtype in _AS_STORED.items() if dtype.is_floating_point}


class Torch:
    """The Framework that loads tensors on to one device. Floats are cast to `dtype`, if given."""

    def __init__(self, device: Device, dtype: torch.dtype | None = None) -> None:
        if dtype is not None and not any(DTYPES[code] is dtype for code in _CASTABLE):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        self._device = CPU if device is None or device == "cpu" else torch.device(device)
        self._dtype = dtype
        self.is_on_host = self._device is CPU or self._device.type == "cpu"

    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        dtype, shape = describe(entry, path)
        return dtype.itemsize, shape

    def casts(self, entry: Entry) -> bool:
        return entry.dtype in _CASTABLE and self._dtype not in (None, DTYPES[entry.dtype])

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[Tensor]:
        if self.is_on_host or engine_reaches(self._device):
            return self._read(reader, entries, self._device)
        groups = in_groups(entries, lambda entry: entry.size, _MOST_BOUNCED_BYTES)
        return [self.place(tensor) for group in groups for tensor in self._read(reader, group, CPU)]

    def allocate(self, entries: Sequence[Entry], path: str) -> list[Tensor]:
        with torch.inference_mode(False):  # They may be asked for after it has ended.
            return _allocate(path, CPU, entries)

    def place(self, array: Tensor) -> Tensor:
        return array if self.is_on_host else array.to(self._device)

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> Tensor:
        if not memory:
            return torch.empty(shape, dtype=DTYPES[entry.dtype], device=self._device)
        return self.place(tensor_over(memory, DTYPES[entry.dtype], shape))

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        raw = _RAW[len(into) // prod(shape)]
        steps = [stride // raw.itemsize for stride in strides]
        items = torch.frombuffer(source, dtype=raw).as_strided(shape, steps)
        tensor_over(into, raw, shape).copy_(items)

    def _read(
        self, reader: SafetensorsReader, entries: Sequence[Entry], on: torch.device
    ) -> list[Tensor]:
        allocate = partial(_allocate, reader.path, on)
        if self._dtype is None:
            return reader.read_new(entries, allocate)
        cast = partial(_read_cast, reader, on, self._dtype)
        return load_split(entries, self.casts, cast, lambda rest: reader.read_new(rest, allocate))


def _allocate(path: str, on: torch.device, entries: Sequence[Entry]) -> list[Tensor]:
    if all(entry.size < SMALLEST_LARGE and entry.dtype in _AS_STORED for entry in entries):
        return [torch.empty(e.shape, dtype=_AS_STORED[e.dtype], device=on) for e in entries]
    return empty_tensors([(*describe(entry, path), entry.offset) for entry in entries], on)


def _read_cast(
    reader: SafetensorsReader, on: torch.device, dtype: torch.dtype, entries: Sequence[Entry]
) -> list[Tensor]:
    tensors = empty_tensors([(dtype, entry.shape, 0) for entry in entries], on)

    def take(index: int, start: int, piece: memoryview) -> None:
        items = torch.frombuffer(piece, dtype=DTYPES[entries[index].dtype])
        first = start // items.itemsize
        tensors[index].view(-1)[first : first + len(items)].copy_(items)

    reader.read_pieces(entries, take)
    return tensors
