"""Bringing a source's values into memory that the caller has."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..._disk.storage import host_bytes
from ..._io.memory import PAGE, SMALLEST_LARGE
from ..._io.window import Window
from .._tensors import CPU
from .blocks import start_reading
from .sources import Source

# What torch's allocators give, and so the most that a kernel may count on.
_ALIGNMENT = {"cpu": 64, "cuda": 512}
_LEAST_ALIGNMENT = {"cpu": 8, "cuda": 256}
_PIECE_BYTES = 16 << 20


def new_bytes(nbytes: int, device: torch.device) -> Tensor:
    """Large host memory is mapped, so that it goes back to the system when it is freed."""
    with torch.inference_mode(False):
        if device.type == "cpu" and nbytes >= SMALLEST_LARGE:
            return host_bytes(nbytes)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def values_in(memory: Tensor, source: Source) -> Tensor:
    return memory[: source.nbytes].view(source.dtype).view(source.shape)


class Transfer:
    """Where a source's values go in `size` bytes, with what they are computed from after them."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self._raws = source, source.to_read()
        self._starts: list[int] = []
        alignment = _ALIGNMENT[device.type]
        end = source.nbytes if source.runs is None else 0
        self.alignment = alignment  # That the memory needs.
        for raw in self._raws:
            end += -end % alignment
            if raw.runs and raw.nbytes >= SMALLEST_LARGE:
                offset = raw.runs[0].block.offset + raw.runs[0].start
                if offset % max(raw.dtype.itemsize, _LEAST_ALIGNMENT[device.type]) == 0:
                    end += (offset - end) % PAGE  # Lined up with the file, it needs no copy.
                    self.alignment = PAGE
            self._starts.append(end)
            end += raw.nbytes
        self.size = end + -end % self.alignment
        self.bytes_to_read = sum(raw.nbytes for raw in self._raws)
        self._blocks = {run.block for raw in self._raws for run in raw.runs or ()}

    def refuse_if_damaged(self) -> None:
        """Its bytes may have been kept from before the rest of their tensor was read."""
        for block in self._blocks:
            block.refuse_if_damaged()

    def start(self, memory: Tensor, window: Window, *, checked: bool = True) -> Tensor:
        """Gives the part of the memory that has the values, once the window is drained."""
        raws = list(zip(self._raws, self._starts, strict=True))
        start_reading([(raw.runs or (), memory[at:]) for raw, at in raws], window, checked=checked)
        if self.source.runs is None:
            read = iter([values_in(memory[at:], raw) for raw, at in raws])
            window.then(partial(self.source.fill, read, values_in(memory, self.source)))
        return self.place_in(memory)

    def place_in(self, memory: Tensor) -> Tensor:
        return memory[0 if self.source.runs is None else self._starts[0] :][: self.source.nbytes]


def read_bytes(source: Source, device: torch.device = CPU, *, checked: bool = True) -> Tensor:
    """For use at once: it may hold on to more memory than its own."""
    transfer = Transfer(source, device)
    with Window(counted=False) as window:
        memory = transfer.start(new_bytes(transfer.size, device), window, checked=checked)
        window.drain()
    return memory


def read_tensors(sources: Sequence[Source], device: torch.device) -> list[Tensor]:
    """Ordinary tensors, to keep. Those that are computed are read one at a time."""
    tensors = [values_in(new_bytes(source.nbytes, device), source) for source in sources]
    pairs = list(zip(sources, tensors, strict=True))
    with Window(counted=False) as window, torch.no_grad():
        direct = ((s.runs, t.view(-1).view(torch.uint8)) for s, t in pairs if s.runs and s.nbytes)
        start_reading(direct, window)
        for source, tensor in pairs:
            if source.runs is None:
                for start, piece in pieces_of(source):
                    target = tensor[start : start + piece.shape[0]] if piece.shape else tensor
                    target.copy_(values_in(read_bytes(piece, device), piece))
        window.drain()
    return [tensor.detach() for tensor in tensors]


def pieces_of(source: Source) -> list[tuple[int, Source]]:
    """Runs of rows, each with its first. Only one, if a few rows cost as much as the whole."""
    if source.nbytes <= _PIECE_BYTES:
        return [(0, source)]
    rows = source.shape[0]
    step = max(1, _PIECE_BYTES * rows // source.nbytes)
    if Transfer(source.narrow(0, 0, step), CPU).size > source.nbytes:
        return [(0, source)]
    return [(at, source.narrow(0, at, min(step, rows - at))) for at in range(0, rows, step)]
