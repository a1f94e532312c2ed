"""Running saves in the background: in order for each path, a few at a time, and to the end."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from .._formats.shards import is_index

if TYPE_CHECKING:
    from .._native import _Path

MOST_IN_FLIGHT = 2


class _Queue:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.snapshots = 0  # Being taken; those that are taken count in `saves`.
        self.saves: list[tuple[str, Future[None]]] = []  # Oldest first.
        self.writers: set[int] = set()  # Threads whose turn it is.


_queue = _Queue()


def canonical(path: _Path) -> str:
    """One name for all of a path's spellings. A symlink at the path itself is not followed."""
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(folder), name)


def wait_for(path: _Path) -> None:
    """Wait until the saves to a path that were started so far have ended, well or not.

    A folder stands for every path under it, and a shard index for those under its folder.
    """
    queue = _queue
    if queue.saves and threading.get_ident() not in queue.writers:
        name = canonical(path)
        names = (name, os.path.realpath(name))
        folder = os.path.dirname(name) if is_index(name) else names[1]
        under = os.path.join(folder, "")
        with queue.changed:
            earlier = [s for s in queue.saves if s[0] in names or s[0].startswith(under)]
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
    queue, outcome = _queue, Future[None]()
    outcome.set_running_or_notify_cancel()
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
            _fail(outcome, path, failure)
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
    return outcome


def _fail(outcome: Future[None], path: str, error: BaseException) -> None:
    """Log it at once: nobody may ever ask the future, and not every process runs exit handlers."""
    traceback.clear_frames(error.__traceback__)  # They would keep the snapshot alive.
    try:
        logging.getLogger("tensorferry").error("async_save to %s failed", path, exc_info=error)
    finally:
        outcome.set_exception(error)


def _forget_parents_saves() -> None:
    global _queue
    inherited, _queue = _queue, _Queue()
    for path, outcome in inherited.saves:
        Future.__init__(outcome)  # Its lock may be held, and its callbacks are the parent's.
        outcome.set_exception(RuntimeError(f"the save to {path} belongs to the parent process"))


os.register_at_fork(after_in_child=_forget_parents_saves)
