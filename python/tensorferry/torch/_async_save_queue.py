"""Running saves in the background: in order for each path, a few at a time, and to the end."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._native import _Path

MOST_IN_FLIGHT = 2


class _Outcome(Future[None]):
    """Reports a failure that nobody asked about, when it is collected or at exit."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._unseen: list[BaseException] = []
        weakref.finalize(self, _report, path, self._unseen)
        self.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> None:
        # Its frames would keep the snapshot alive.
        traceback.clear_frames(error.__traceback__)
        # A copy, since the error may come to refer to this future, which could then never die.
        self._unseen.append(RuntimeError("".join(traceback.format_exception(error))))
        self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unseen.clear()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def _report(path: str, unseen: list[BaseException]) -> None:
    if unseen:
        raise RuntimeError(f"async_save to {path} failed, and nobody asked:\n{unseen.pop()}")


class _Queue:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.snapshots = 0  # Being taken; those that are taken count in `saves`.
        self.saves: list[tuple[str, _Outcome]] = []  # Oldest first.
        self.writers: set[int] = set()  # Threads whose turn it is.


_queue = _Queue()


def canonical(path: _Path) -> str:
    """One name for all of a path's spellings. A symlink at the path itself is not followed."""
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(folder), name)


def wait_for(path: _Path) -> None:
    """Wait until the saves to a path that were started so far have ended, well or not."""
    queue = _queue
    if queue.saves and threading.get_ident() not in queue.writers:
        name = canonical(path)
        with queue.changed:
            earlier = [save for save in queue.saves if save[0] == name]
            queue.changed.wait_for(lambda: not any(save in queue.saves for save in earlier))


@contextlib.contextmanager
def room() -> Iterator[None]:
    """Wait until another snapshot is allowed. Take it, and call `start`, inside the block."""
    queue = _queue
    with queue.changed:
        queue.changed.wait_for(lambda: queue.snapshots + len(queue.saves) < MOST_IN_FLIGHT)
        queue.snapshots += 1
    try:
        yield
    finally:
        with queue.changed:
            queue.snapshots -= 1
            queue.changed.notify_all()


def start(path: str, write: Callable[[], None]) -> Future[None]:
    """Call `write` on a thread that the interpreter waits for, after earlier saves to `path`."""
    queue, outcome = _queue, _Outcome(path)
    save, work = (path, outcome), [write]

    def run() -> None:
        with queue.changed:
            if save not in queue.saves:  # Ctrl-C came while the thread was starting.
                return
            queue.changed.wait_for(lambda: next(s for s in queue.saves if s[0] == path) is save)
            queue.writers.add(threading.get_ident())
        failure = None
        try:
            work.pop()()
        except BaseException as error:
            failure = error
        # Before the future's callbacks run, since they may save or load.
        with queue.changed:
            queue.writers.remove(threading.get_ident())
            queue.saves.remove(save)
            queue.changed.notify_all()
        if failure:
            outcome.fail(failure)
        else:
            outcome.set_result(None)
        del failure

    thread = threading.Thread(target=run, name="tensorferry-async-save", daemon=False)
    # The interpreter waits for no thread that an exit handler starts.
    exiting = not threading.main_thread().is_alive()
    with queue.changed:
        if not exiting:
            thread.start()
        queue.saves.append(save)
    if exiting:
        run()
        outcome.result()
    return outcome


def _forget_parents_saves() -> None:
    global _queue
    inherited, _queue = _queue, _Queue()
    for path, outcome in inherited.saves:
        Future.__init__(outcome)  # Its lock may be held, and its callbacks are the parent's.
        outcome.set_exception(RuntimeError(f"the save to {path} belongs to the parent process"))


os.register_at_fork(after_in_child=_forget_parents_saves)
