"""Who may use an optimizer's state, and when."""

import os
import threading
from functools import partial

from .._compat.tensors import without_grad
from .._native import Guard, defer_signals, resume_signals

DEFERRING_SIGNALS = (defer_signals, resume_signals)


class Access:
    """One thread at a time, with autograd off. Each method gives a context manager."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._readers: list[int] = []

    def holding(self) -> Guard:
        self._check_process()
        return Guard((self._lock.acquire, self._lock.release), without_grad())

    def reading(self) -> Guard:
        """A signal handler that interrupts this may read too."""
        self._check_process()
        return Guard(
            (self._lock.acquire, self._lock.release),
            (partial(self._readers.append, threading.get_ident()), self._readers.pop),
            without_grad(),
        )

    def changing(self) -> Guard:
        """Signal handlers run afterwards, so what they save, the model too, is whole."""
        self._check_process()
        if threading.get_ident() in self._readers:
            raise RuntimeError(
                "the optimizer's state can't change while it is being saved; "
                "step or load once save_state() or state_dict() has returned"
            )
        return Guard(DEFERRING_SIGNALS, (self._lock.acquire, self._lock.release), without_grad())

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("the optimizer's state belongs to the process that made it")
