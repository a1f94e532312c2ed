"""What holds a streamed model's DiskTensors.

A weight moves from the checkpoint to a place in the swap directory as it is first written, front
to back. So one that is overwritten in order is never copied.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from ..._compat.operators import is_making_graph
from ..._disk.access import Stage
from ..._disk.storage import (
    DiskStorage,
    QueuingBacking,
    Scratch,
    Span,
    check_sound,
    host_bytes,
    locked,
    write_spans,
)
from ..._disk.tensor import DiskTensor, fill, view_of
from ..._disk.view import PIECE_BYTES, View, move_to_scratch
from ..._io.window import Window
from ..._native import Guard
from .gradients import GradientSwap
from .places import Place, Places
from .reader import read_ranges
from .rewrite import Rewrite
from .sources import Source, Stored
from .supply import Supply
from .weights import Weight

_Result = TypeVar("_Result")


class _Move:
    """The first `done` bytes of a weight are in its new place, and the rest in its source."""

    def __init__(self, weight: Weight, place: Place) -> None:
        self.place, self.done = place, 0
        self.source = Stored(place, 0, weight.source.dtype, weight.source.shape)


class WeightBacking(QueuingBacking):
    """A storage's key is its Weight. Without `places`, a changed one moves to the scratch space."""

    def __init__(self, supply: Supply, scratch: Scratch, places: Places | None) -> None:
        remedy = "load a checkpoint with load_model() or load_state_dict()"
        super().__init__(scratch, "the streamed model", remedy)
        self.supply, self._places = supply, places
        self._callers: list[None] = []
        self._released: deque[Weight] = deque()  # Any thread may add to it, at any moment.
        self._moves: dict[Weight, _Move] = {}
        self._homes: dict[Weight, Place] = {}
        self._restored: WeakSet[Weight] = WeakSet()

    def storage_for(self, weight: Weight) -> DiskStorage:
        storage = DiskStorage(self, weight, weight.source.nbytes)
        weight.storages.add(storage)
        return storage

    def derive(
        self, weight: Weight, key: Hashable, make: Callable[[Source], Source]
    ) -> DiskStorage:
        """A new storage whose values are made from a weight's as they are read."""

        def derived() -> DiskStorage:
            child = weight.derived.get(key)
            if child is None:
                child = Weight(weight.name, make(weight.source), weight.device, weight.use)
                child.parent, child.make, weight.derived[key] = weight, make, child
            child.refresh()
            return self.storage_for(child)

        return self.supplying([], derived)

    def check_move(self, device: torch.device) -> None:
        """Module.to() would copy the whole model. Frameworks move it to the CPU as they end."""
        if device.type != "cpu":
            raise RuntimeError(
                f"a streamed model can't be moved to {device}; give device='{device}' to stream() "
                "or from_pretrained() instead"
            )

    def share(self, storage: DiskStorage) -> DiskStorage:
        return self.derive(storage.key, None, lambda source: source)

    def supplying(
        self, needed: Iterable[Weight], action: Callable[..., _Result], *arguments: object
    ) -> _Result:
        """Call what uses the supply or a weight's source, once no job is changing `needed`."""
        if is_making_graph():
            raise RuntimeError(
                "make_fx can't trace a streamed model, whose weights pass through buffers that "
                "are used again; trace one that is in memory"
            )
        with self.access.reading():
            for weight in needed:
                self._wait_for(weight)
            if self._callers:
                raise RuntimeError(
                    "a signal handler can't compute with a streamed model's weights while the "
                    "model is running; it may save them"
                )
            self.integrity.check()
            with Guard((partial(self._callers.append, None), self._callers.pop)):
                self._forget_released()
                for weight in list(self._moves):
                    self._move_up_to(weight, weight.source.nbytes)
                return action(*arguments)

    def _wait_for(self, weight: Weight) -> None:
        if stage := weight.unfinished_stage():
            stage.wait()
            if not stage.is_done:
                self.integrity.check()

    def read(self, spans: Sequence[Span], window: Window) -> None:
        """Past the buffers, so that saving disturbs nothing that has been learnt."""
        if isinstance(self.scratch, GradientSwap):
            self.scratch.memory.clear()  # A save needs the room for buffers of its own.
        ranges: list[tuple[Source, int, Tensor]] = []
        for storage, offset, memory in spans:
            weight: Weight = storage.key
            self._wait_for(weight)
            if self.supply.copies_of(weight).read(offset, memory):
                continue
            move = self._moves.get(weight)
            moved = min(max(move.done - offset, 0), len(memory)) if move else 0
            if move and moved:
                ranges.append((move.source, offset, memory[:moved]))
            if moved < len(memory):
                ranges.append((weight.source, offset + moved, memory[moved:]))
        read_ranges(ranges, window)

    def start_writing(self, spans: Sequence[Span], window: Window) -> None:
        self._forget_released()
        if self._places is None:
            move_to_scratch(list({span.storage for span in spans}))
            write_spans(spans)
            return
        for storage, offset, memory in spans:
            if storage.key.parent or len(storage.key.storages_now()) > 1:
                self._separate(storage)
            weight: Weight = storage.key
            self._separate_derived(weight)
            if weight not in self._homes:
                self._begin_move(weight)
            self._move_up_to(weight, offset)
            self.supply.update(weight, offset, memory)
            self._homes[weight].start_writing(offset, memory, window)
            self._note_moved(weight, offset + len(memory))

    def can_lend(self, storage: DiskStorage) -> bool:
        """Not before its first change: a checkpoint's blocks are checked by one thread only."""
        weight: Weight = storage.key
        is_at_home = weight in self._homes and weight not in self._moves
        return is_at_home and weight.storages_now() == [storage]

    def lend(self, storage: DiskStorage, stage: Stage) -> DiskStorage:
        weight: Weight = storage.key
        self._separate_derived(weight)
        rewrite = Rewrite(storage, self._homes[weight], *self.supply.lend(weight), stage)
        weight.rewriting = stage
        return DiskStorage(rewrite, None, storage.nbytes)

    def _begin_move(self, weight: Weight) -> None:
        assert self._places
        move = self._moves[weight] = _Move(weight, self._places.allocate(weight.source.nbytes))
        self._homes[weight] = move.place

    def _move_up_to(self, weight: Weight, end: int) -> None:
        while (move := self._moves.get(weight)) and move.done < end:
            memory = host_bytes(min(end - move.done, PIECE_BYTES))
            with Window(counted=False) as window:
                read_ranges([(weight.source, move.done, memory)], window)
                window.drain()
                move.place.start_writing(move.done, memory, window)
                window.drain()
            self._note_moved(weight, move.done + len(memory))
        self._note_moved(weight, 0)  # Ctrl-C may have come just after the last piece.

    def _note_moved(self, weight: Weight, end: int) -> None:
        if move := self._moves.get(weight):
            move.done = max(move.done, end)
            if move.done == weight.source.nbytes:
                weight.set_source(move.source)
                del self._moves[weight]

    def _separate(self, storage: DiskStorage) -> None:
        """Give it a weight of its own, whose values depend on no other's."""
        shared: Weight = storage.key
        storage.key = weight = Weight(shared.name, shared.source, shared.device, shared.use)
        weight.storages.add(storage)
        if any(
            isinstance(run.block, Place)
            for raw in shared.source.to_read()
            for run in raw.runs or ()
        ):
            self._begin_move(weight)
            self._move_up_to(weight, weight.source.nbytes)

    def _separate_derived(self, weight: Weight) -> None:
        """Its casts and copies keep the values that it had."""
        for child in weight.derived.values():
            if not child.is_stale:
                self._separate_derived(child)
                for storage in child.storages_now():
                    self._separate(storage)
                self.supply.forget(child)
                child.is_stale = True

    def overwrite(self, view: View, values: Tensor) -> None:
        """All of a weight. After a failed change, the last of the changed ones ends the damage."""
        sources = [view_of(values).storage] if isinstance(values, DiskTensor) else []
        with locked([view.storage, *sources], [view.storage]):
            check_sound(sources)
            if self.integrity.is_sound:
                with self.integrity.changing("loading a weight"):
                    fill([(view, values)])
                return
            self._restored.discard(view.storage.key)
            view.storage.key.rewriting = None
            fill([(view, values)])
            self._restored.add(view.storage.key)
            if all(weight in self._restored for weight in self._homes if weight.storages_now()):
                with self.integrity.replacing("loading"):
                    self._restored.clear()

    def release(self, key: Any, nbytes: int) -> None:
        self._released.append(key)

    def _forget_released(self) -> None:
        """A cast will be asked for again, so it lasts as long as its parent."""
        while self._released:
            weight = self._released.pop()
            if weight.parent is None and not weight.storages_now():
                self._moves.pop(weight, None)
                self._homes.pop(weight, None)
                self.supply.forget(weight)
                for child in weight.derived.values():
                    child.parent = None
                    self._released.append(child)
                weight.derived.clear()
