"""A change that another thread finishes, after the call that asked for it has returned."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import torch

from .._native import Guard
from .access import Integrity, Stage
from .storage import Backing


class Job:
    """Its work takes no lock, so whoever holds one may wait for it.

    Within `preparing`, call `start` first and `assign` last. Ctrl-C may come anywhere in between.
    """

    def __init__(self, action: str) -> None:
        self._action = action
        self._gate = threading.Lock()
        self._stages = [Stage()]
        self._changed: list[Integrity] = []
        self._work: Callable[[], object] | None = None

    def preparing(self) -> Guard:
        """The work begins after this block."""
        return Guard((self._gate.acquire, self._gate.release))

    def start(self) -> bool:
        """Whether there is a thread for it, as there is not while the interpreter exits."""
        try:
            threading.Thread(target=self._run, name="tensorferry-step", daemon=False).start()
        except RuntimeError:
            return False
        return True

    def add_stage(self) -> Stage:
        self._stages.append(Stage())
        return self._stages[-1]

    def assign(
        self,
        work: Callable[[], object],
        *,
        owned: Backing,
        changed: Iterable[Backing],
        read: Iterable[Backing],
    ) -> None:
        """Changes to any of them wait for the end, and so do reads of `owned`.

        Each of `changed` has its readers wait for stages.
        """
        changed = {owned, *changed}
        for backing in {*changed, *read}:
            backing.access.wait_first(self._stages[0], to_read=backing is owned)
        self._changed = [backing.integrity for backing in changed]
        self._work = work

    def _run(self) -> None:
        try:
            with self._gate, torch.no_grad():
                if self._work:
                    self._work()
        except BaseException as error:
            for integrity in self._changed:
                integrity.fail(self._action, error)
        finally:
            self._work = None  # It holds the gradients.
            for stage in reversed(self._stages):
                stage.end()
