"""A change that another thread finishes, after the call that asked for it has returned."""

from __future__ import annotations

import _thread
import atexit
import os
import threading
from collections.abc import Callable, Iterable

import torch

from .._native import Guard
from .access import Integrity, Stage
from .storage import Backing

_running: set[Job] = set()
_exiting = False


class Job:
    """Its work takes no tensor's lock, so whoever holds one may wait for it.

    Within `preparing`, call `start` first and `assign` last. Ctrl-C may come anywhere in between.
    """

    def __init__(self, action: str) -> None:
        self._action = action
        self._gate = threading.Lock()
        self._stages = [Stage()]
        self._changed: list[Integrity] = []
        self._work: Callable[[], object] | None = None
        self._is_abandoned = False

    def preparing(self) -> Guard:
        """The work begins after this block."""
        return Guard((self._gate.acquire, self._gate.release))

    def start(self) -> bool:
        """Whether there is a thread for it, as there is not while the interpreter exits."""
        if _exiting:
            return False
        try:
            # Ctrl-C within Thread.start can leave a lock held that the new thread needs.
            _thread.start_new_thread(self._run, ())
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
        _running.add(self)
        self._work = work

    def poll(self) -> None:
        """For the work to call often."""
        if self._is_abandoned:
            raise KeyboardInterrupt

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
            _running.discard(self)


def _wait_at_exit() -> None:
    global _exiting
    _exiting = True
    for job in _running.copy():
        job._stages[0].wait()


def _abandon_at_exit() -> None:
    """After Ctrl-C has ended that wait. A thread that is left within torch aborts the process."""
    for job in _running.copy():
        job._is_abandoned = True
    _wait_at_exit()


os.register_at_fork(after_in_child=_running.clear)
atexit.register(_abandon_at_exit)
try:
    # It runs before exit handlers, and in multiprocessing's children too.
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _exiting = True
