"""What holds a streamed model's DiskTensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._disk.storage import Backing, DiskStorage, Scratch, Span, write_spans
from ..._disk.view import move_to_scratch
from ..._io.window import Window
from ..._native import Guard
from .blocks import start_reading, within
from .sources import Source
from .supply import Supply
from .transfer import read_bytes
from .weights import Weight

_Result = TypeVar("_Result")


class WeightBacking(Backing):
    """A storage's key is its Weight."""

    def __init__(self, supply: Supply, scratch: Scratch) -> None:
        super().__init__(scratch, "the streamed model", "load it again")
        self.supply = supply
        self._callers: list[None] = []

    def storage_for(self, weight: Weight) -> DiskStorage:
        return DiskStorage(self, weight, weight.source.nbytes)

    def derive(self, weight: Weight, key: Hashable, make: Callable[[], Source]) -> DiskStorage:
        """A new storage whose values are made from a weight's as they are read."""
        if key not in weight.derived:
            child = Weight(weight.name, make(), weight.device, weight.use)
            child.parent = weight
            weight.derived[key] = child
        return self.storage_for(weight.derived[key])

    def check_move(self, device: torch.device) -> None:
        """Module.to() would copy the whole model. Frameworks move it to the CPU as they end."""
        if device.type != "cpu":
            raise RuntimeError(
                f"a streamed model can't be moved to {device}; give device='{device}' to stream() "
                "or from_pretrained() instead"
            )

    def share(self, storage: DiskStorage) -> DiskStorage:
        weight: Weight = storage.key
        return self.derive(weight, weight.source.dtype, lambda: weight.source)

    def supplying(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Call one of the supply's methods."""
        with self.access.reading():
            if self._callers:
                raise RuntimeError(
                    "a signal handler can't compute with a streamed model's weights while the "
                    "model is running; it may save them"
                )
            self.integrity.check()
            with Guard((partial(self._callers.append, None), self._callers.pop)):
                return action(*arguments)

    def read(self, spans: Sequence[Span], window: Window) -> None:
        """Past the buffers, so that saving disturbs nothing that has been learnt."""
        direct = []
        for storage, offset, memory in spans:
            weight: Weight = storage.key
            if (runs := weight.source.runs) is not None:
                direct.append((within(runs, offset, len(memory)), memory))
            else:
                _compute_span(weight, offset, memory)
        start_reading(direct, window)

    def write(self, spans: Sequence[Span]) -> None:
        """An edited weight moves to the scratch space first."""
        move_to_scratch(list({span.storage for span in spans}))
        write_spans(spans)

    def release(self, key: Any, nbytes: int) -> None:
        weight: Weight = key
        if weight.parent is None:  # A cast will be asked for again, while its parent lasts.
            for child in weight.derived.values():
                child.parent = None
            self.supply.gone.append(weight)


def _compute_span(weight: Weight, offset: int, memory: Tensor) -> None:
    first, skipped = divmod(offset, weight.row_bytes)
    count = -(-(skipped + len(memory)) // weight.row_bytes)
    memory.copy_(read_bytes(weight.source.narrow(0, first, count))[skipped:][: len(memory)])
