"""Running saves in the background: in order for each path, a few at a time, and to the end.

A signal handler may raise, or call in again, between any two steps of a caller. So callers hold no
lock: each change to the queue is one list operation, and readers work on copies.
"""

from __future__ import annotations

import _thread
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..._formats.safetensors.shards import is_index
from ..._native import Guard
from ..._types import AnyPath
from .future import SLICE_S, Latch, SaveFuture, on_new_thread

MOST_IN_FLIGHT = 2
_LONGEST_LOGGING_S = 1.0


class _Save:
    def __init__(self, path: str) -> None:
        self.path = path
        self.caller = threading.get_ident()
        self.writer: int | None = None
        self.write: Callable[[], None] | None = None
        self.written = Latch()  # Well or not.
        self.reported = Latch()
        self.future = SaveFuture()


class _Queue:
    """Each list has the oldest first."""

    def __init__(self) -> None:
        self.calls: list[_Save] = []  # Waiting for room, or taking a snapshot.
        self.saves: list[_Save] = []  # Handed to a thread, and not yet reported.

    def unwritten(self) -> list[_Save]:
        return [save for save in self.saves.copy() if not save.written.is_set]

    def is_called_by_writer(self) -> bool:
        """A writer, or its progress callback, would wait for itself."""
        return any(save.writer == threading.get_ident() for save in self.unwritten())


_queue = _Queue()
_exiting = False


def canonical(path: AnyPath) -> str:
    """One name for all of a path's spellings. A symlink at the path itself is not followed."""
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(folder), name)


def wait_for(path: AnyPath) -> None:
    """Wait until the saves to a path that were started so far have ended, well or not.

    A folder stands for every path under it, and a shard index for those under its folder.
    """
    if _queue.saves and not _queue.is_called_by_writer():
        name = canonical(path)
        names = (name, os.path.realpath(name))
        folder = os.path.dirname(name) if is_index(name) else names[1]
        under = os.path.join(folder, "")
        for save in _queue.unwritten():
            if save.path in names or save.path.startswith(under):
                save.written.wait()


def submit(path: str, snapshot: Callable[[], Callable[[], None]]) -> Future[None]:
    """Call `snapshot` once there is room, and what it gives after the earlier saves to `path`."""
    queue, save = _queue, _Save(path)
    with Guard((partial(queue.calls.append, save), partial(queue.calls.remove, save))):
        _wait_for_room(queue, save)
        save.write = snapshot()
        if _exiting:  # Nothing would wait for a thread.
            wait_for(path)
            if (failure := _write(save, Exception)) is not None:
                _log(path, failure)
            save.future.finish(failure)
            return save.future
        # Thread.start shares locks with the new thread, and a handler may run while it has them.
        _thread.start_new_thread(_run, (queue, save))
        queue.saves.append(save)
    if _exiting:
        save.reported.wait()
    return save.future


def _wait_for_room(queue: _Queue, save: _Save) -> None:
    while not queue.is_called_by_writer():
        calls = queue.calls.copy()
        calls, writing = calls[: calls.index(save)], queue.unwritten()
        if len({*calls, *writing}) < MOST_IN_FLIGHT:
            return
        if writing:
            writing[0].written.wait(SLICE_S)
        elif any(each.caller == save.caller for each in calls):
            return  # This call interrupted that one, which can't go on before it returns.
        else:
            time.sleep(SLICE_S)


def _run(queue: _Queue, save: _Save) -> None:
    while save in queue.calls and save not in queue.saves:
        time.sleep(0.001)
    saves = queue.saves.copy()
    if save not in saves:  # The caller was interrupted.
        return
    try:
        save.writer = threading.get_ident()
        for earlier in saves[: saves.index(save)]:
            if earlier.path == save.path:
                earlier.written.wait()
        failure = _write(save, BaseException)
        save.written.set()  # Before the future's callbacks run, since they may save or load.
        if failure is not None:
            # A handler that waits for the future may have interrupted a holder of logging's locks.
            on_new_thread(partial(_log, save.path, failure), wait_s=_LONGEST_LOGGING_S)
        save.future.finish(failure)
    finally:
        queue.saves.remove(save)
        save.reported.set()


def _write(save: _Save, caught: type[BaseException]) -> BaseException | None:
    try:
        assert save.write is not None
        save.write()
    except caught as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the snapshot alive.
        return error
    finally:
        save.write = None
    return None


def _log(path: str, error: BaseException) -> None:
    """At once: nobody may ever ask the future, and not every process runs exit handlers."""
    logging.getLogger("tensorferry").error("async_save to %s failed", path, exc_info=error)


def _finish_at_exit() -> None:
    global _exiting
    _exiting = True
    for save in _queue.saves.copy():
        save.reported.wait()


def _forget_parents_saves() -> None:
    global _queue
    inherited, _queue = _queue, _Queue()
    for save in inherited.saves:
        if not save.future.done():
            SaveFuture.__init__(
                save.future
            )  # Its lock may be held; its callbacks are the parent's.
            error = RuntimeError(f"the save to {save.path} belongs to the parent process")
            save.future.finish(error)


os.register_at_fork(after_in_child=_forget_parents_saves)
try:
    # As concurrent.futures does. Unlike atexit's handlers, it runs in multiprocessing's children.
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _exiting = True
