"""A Future that a signal handler can wait for, whatever call on it the handler interrupted."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

SLICE_S = 0.02

_Callback = Callable[[Future[None]], object]


class Latch:
    """An event that is set once. Unlike with threading.Event, a waiter holds up nobody."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake = threading.Lock()
        self._wake.acquire()

    def set(self) -> None:
        self.is_set = True
        self._wake.release()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # In slices, because a waiter may be interrupted before it wakes the next one.
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._wake.acquire(timeout=min(left, SLICE_S)):
                self._wake.release()
        return self.is_set


class SaveFuture(Future[None]):
    """Running from the start. Future's own methods take a lock that finishing it needs too.

    That lock and the state behind it are kept only for concurrent.futures.wait and as_completed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._finished = Latch()
        self._failure: BaseException | None = None
        self._callbacks: deque[_Callback] = deque()

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def running(self) -> bool:
        return not self._finished.is_set

    def done(self) -> bool:
        return self._finished.is_set

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._finished.wait(timeout):
            raise TimeoutError
        return self._failure

    def result(self, timeout: float | None = None) -> None:
        if (failure := self.exception(timeout)) is not None:
            try:
                raise failure
            finally:
                del self, failure  # The traceback would hold them in a cycle.

    def add_done_callback(self, fn: _Callback) -> None:
        if not self.done():
            self._callbacks.append(fn)
            if not self.done():
                return
            try:
                self._callbacks.remove(fn)
            except ValueError:  # `finish` has taken it.
                return
        self._call(fn)

    def __repr__(self) -> str:
        return f"<Future at {id(self):#x} state={'finished' if self.done() else 'running'}>"

    def finish(self, failure: BaseException | None) -> None:
        """Wake every waiter, and start the callbacks."""
        self._failure = failure
        # An interrupted caller of wait() may hold this lock, or its waiter's, for any time.
        is_locked = self._condition.acquire(timeout=SLICE_S)
        self._finished.set()
        if is_told := is_locked and not self._waiters:
            self._tell_waiters()
        if is_locked:
            self._condition.release()
        if not is_told:
            on_new_thread(self._tell_waiters, daemon=True)
        if self._callbacks:
            on_new_thread(self._run_callbacks)

    def _tell_waiters(self) -> None:
        if self._failure is None:
            self.set_result(None)
        else:
            self.set_exception(self._failure)

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            self._call(callback)

    def _call(self, callback: _Callback) -> None:
        try:
            callback(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("a callback of %r failed", self)


def on_new_thread(work: Callable[[], None], *, daemon: bool = False, wait_s: float = 0) -> None:
    """Or on this one, if there are no more threads to be had."""
    thread = threading.Thread(target=work, name="tensorferry-async-save", daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        work()
    else:
        thread.join(wait_s)
