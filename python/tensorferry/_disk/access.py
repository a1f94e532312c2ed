"""Who may use bytes on disk, and when."""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import TYPE_CHECKING, Self

from .._compat.tensors import without_grad
from .._native import Guard, defer_signals, resume_signals

if TYPE_CHECKING:
    from .._native import _Step

DEFERRING_SIGNALS = (defer_signals, resume_signals)
_NOTHING = bool  # For a Guard, which needs a function that is written in C.


class Stage:
    """A share of a job. Unlike an Event, it may be waited for within a signal handler."""

    def __init__(self) -> None:
        self.is_done = self.has_ended = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def finish(self) -> None:
        self.is_done = True
        self.end()

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._lock.release()

    def wait(self) -> None:
        """If it is not done then, the job has failed, and has spoiled what it was changing."""
        if not self.has_ended:
            with self._lock:
                pass


class Access:
    """One thread at a time, with autograd off, in the process that made it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._readers: list[int] = []
        self._waits: list[tuple[Stage, bool]] = []  # Several jobs may be reading it.

    def wait_first(self, stage: Stage, *, to_read: bool) -> None:
        """From now on it comes before each change, and perhaps before each read."""
        self._waits = [*(each for each in self._waits if not each[0].has_ended), (stage, to_read)]

    def _wait(self, changing: bool) -> None:
        for stage, to_read in self._waits:
            if changing or to_read:
                stage.wait()

    def holding(self) -> Guard:
        return Guard(*self._locking())

    def reading(self) -> Guard:
        """A signal handler that interrupts this may read too."""
        return Guard(*self.steps(changing=False))

    def changing(self) -> Guard:
        """Signal handlers run afterwards, so what they save, the model too, is whole."""
        return Guard(*self.steps(changing=True))

    def steps(self, *, changing: bool) -> list[_Step]:
        """For a Guard that holds several at once."""
        steps, thread = self._locking(), threading.get_ident()
        steps.append((partial(self._wait, changing), _NOTHING))
        if not changing:
            return [*steps, (partial(self._readers.append, thread), self._readers.pop)]
        if thread in self._readers:
            raise RuntimeError(
                f"{self._subject} can't change while it is being saved or read; "
                "change it once that call has returned"
            )
        return [DEFERRING_SIGNALS, *steps]

    def _locking(self) -> list[_Step]:
        if os.getpid() != self._process:
            raise RuntimeError(f"{self._subject} belongs to the process that made it")
        return [(self._lock.acquire, self._lock.release), without_grad()]


class Integrity:
    """Keeps bytes that a failure left half changed from being used."""

    def __init__(self, subject: str, remedy: str) -> None:
        self._subject, self._remedy = subject, remedy
        self._damage: str | None = None
        self._action = ""

    @property
    def is_sound(self) -> bool:
        return self._damage is None

    def spoil(self, cause: str) -> None:
        self._damage = cause

    def fail(self, action: str, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        self._damage = f"{action} ended with {cause}"

    def check(self) -> None:
        if self._damage is not None:
            raise RuntimeError(
                f"{self._subject} is half updated, because {self._damage}; {self._remedy}"
            )

    def changing(self, action: str) -> Self:
        """Around a change that needs sound bytes, and spoils them unless it runs to its end."""
        self.check()
        return self.replacing(action)

    def replacing(self, action: str) -> Self:
        """Around a change that makes the bytes sound if it runs to its end."""
        self._action = action
        return self

    def __enter__(self) -> None:
        # Marked first and cleared last, so there is no moment at which Ctrl-C slips through.
        self._damage = f"{self._action} has not finished"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._damage = None
        else:
            self.fail(self._action, error)
