"""A streamed weight, and the parts of it that are read, kept and counted as one."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakSet

import torch

from ..._disk.access import Stage
from ..._disk.storage import DiskStorage
from .sources import Source
from .transfer import Transfer

_MOST_SLICES = 1024


class Use(enum.Enum):
    """How a weight is likely to be used. A wrong guess only costs time."""

    WHOLE = enum.auto()
    ROWS = enum.auto()  # An embedding.
    ROUTED = enum.auto()  # A stack of experts.


class Weight:
    """The bytes of a storage. Its source has them in order, and at least one dimension."""

    def __init__(self, name: str, source: Source, device: torch.device, use: Use) -> None:
        self.name, self.device, self.use = name, device, use
        self.source = source if source.shape else source.reshape([1])
        self.rows = self.source.shape[0]
        self.row_bytes = source.nbytes // max(self.rows, 1)
        self.parts: dict[tuple[int, int], Part] = {}
        self.whole = self.part(0, self.rows)
        # Its casts are weights too, and the same ones each time, so that their order is learnt.
        self.derived: dict[Hashable, Weight] = {}
        self.parent: Weight | None = None
        self.make: Callable[[Source], Source] | None = None  # Its source, from its parent's.
        self.is_stale = False  # Its parent has changed.
        self.storages: WeakSet[DiskStorage] = WeakSet()
        self.rewriting: Stage | None = None  # Of the last job that it was lent to.

    def unfinished_stage(self) -> Stage | None:
        """If a job has yet to write its bytes, or those that it is made from."""
        if self.rewriting and not self.rewriting.is_done:
            return self.rewriting
        return self.parent.unfinished_stage() if self.parent else None

    def storages_now(self) -> list[DiskStorage]:
        return [storage for storage in self.storages if storage.key is self]

    def set_source(self, source: Source) -> None:
        """To one of the same shape and dtype."""
        self.source = source.reshape(self.source.shape)
        for part in self.parts.values():
            vars(part).pop("transfer", None)
        self.is_stale = False

    def refresh(self) -> None:
        """Before any of it is read, even ahead: its parent may have moved."""
        if self.is_stale and self.parent and self.make:
            self.parent.refresh()
            self.set_source(self.make(self.parent.source))

    def part(self, start: int, stop: int) -> Part:
        part = self.parts.get((start, stop))
        if part is None:
            part = Part(self, start, stop)
            # Slices that keep moving, as over a table of positions, must not pile up.
            part.is_tracked = len(self.parts) < _MOST_SLICES or self.use is Use.ROUTED
            if part.is_tracked:
                self.parts[start, stop] = part
        return part


class Part:
    """Some rows of a weight."""

    def __init__(self, weight: Weight, start: int, stop: int) -> None:
        self.weight, self.start, self.stop = weight, start, stop
        self.offset, self.nbytes = start * weight.row_bytes, (stop - start) * weight.row_bytes
        self.is_routed = weight.use is Use.ROUTED and stop - start < weight.rows
        self.is_tracked = True

    @cached_property
    def transfer(self) -> Transfer:
        weight = self.weight
        return Transfer(weight.source.narrow(0, self.start, self.stop - self.start), weight.device)
