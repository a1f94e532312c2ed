"""One weight as a job sees it, with nothing that the model's own thread uses meanwhile."""

from __future__ import annotations

from collections.abc import Sequence

from ..._disk.access import Stage
from ..._disk.storage import DiskStorage, QueuingBacking, Span
from ..._io.window import Window
from .copies import Copies
from .handover import Handover
from .places import Place
from .reader import read_ranges


class Rewrite(QueuingBacking):
    """It is written once, front to back, through one window. Its last byte finishes `stage`."""

    def __init__(
        self, original: DiskStorage, home: Place, copies: Copies, handover: Handover, stage: Stage
    ) -> None:
        super().__init__(original.backing.scratch, "this weight", "load a checkpoint")
        self._original = original  # If the model dropped it, its place would be given to another.
        self._source = original.key.source
        self._home, self._copies, self._handover, self._stage = home, copies, handover, stage

    def read(self, spans: Sequence[Span], window: Window) -> None:
        for _, offset, memory in spans:
            if not self._copies.read(offset, memory):
                read_ranges([(self._source, offset, memory)], window)

    def start_writing(self, spans: Sequence[Span], window: Window) -> None:
        for storage, offset, memory in spans:
            self._home.start_writing(offset, memory, window)
            self._copies.write(offset, memory)
            self._handover.give(offset, memory)
            if offset + len(memory) == storage.nbytes:
                window.then(self._stage.finish)
