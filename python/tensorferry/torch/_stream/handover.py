"""A weight's new bytes, from the job that writes them to the pass that waits for them.

When the drive is the limit, the pass follows close behind the job, and is spared reading them.
"""

from __future__ import annotations

import threading

from torch import Tensor

from ..._disk.access import DEFERRING_SIGNALS
from ..._native import Guard
from .copies import Copies
from .weights import Part


class Handover:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._given = 0
        self._targets: dict[Part, Tensor] = {}

    def _holding(self) -> Guard:
        """A signal handler that saved the model would wait for the job, and the job for this."""
        return Guard(DEFERRING_SIGNALS, (self._lock.acquire, self._lock.release))

    def ask(self, part: Part, target: Tensor) -> bool:
        """Whether that is in time. If so, `target` is full once the weight's stage is done."""
        with self._holding():
            if self._given > part.offset:
                return False
            self._targets[part] = target
            return True

    def withdraw(self, part: Part) -> None:
        """Nothing touches its target after this."""
        with self._holding():
            self._targets.pop(part, None)

    def give(self, offset: int, source: Tensor) -> None:
        """Front to back."""
        with self._lock:
            self._given = offset + len(source)
            Copies(self._targets.items()).write(offset, source)
