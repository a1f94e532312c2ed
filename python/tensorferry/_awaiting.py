"""`await request`, with one descriptor for each event loop and no threads."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Generator
from typing import Any

from ._native import Mailbox, Request


class _Watcher:
    """Wakes the tasks of one event loop as their requests finish."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._mailbox = Mailbox()
        self._tickets = itertools.count()
        # A future refers to its loop, so only the loop may keep this watcher alive.
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._mailbox.fileno(), self._wake_finished)

    def watch(self, request: Request, finished: asyncio.Future[None]) -> None:
        ticket = next(self._tickets)
        self._waiting[ticket] = finished
        request._notify(self._mailbox, ticket)

    def _wake_finished(self) -> None:
        for ticket in self._mailbox.collect():
            finished = self._waiting.pop(ticket)
            if not finished.cancelled():
                finished.set_result(None)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]]
_watchers = weakref.WeakKeyDictionary()


def _until_done(request: Request) -> Generator[Any, None, None]:
    if request.done():
        return
    loop = asyncio.get_running_loop()
    known = _watchers.get(loop)
    watcher = known() if known else None
    if watcher is None:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    finished = loop.create_future()
    watcher.watch(request, finished)
    del watcher  # A task left suspended must not keep a closed loop's descriptor open.
    yield from finished.__await__()


def outcome_of(request: Request) -> Generator[Any, None, int]:
    """The iterator behind `await request`."""
    try:
        yield from _until_done(request)
    except asyncio.CancelledError:
        # The task may reuse the memory as it unwinds, so let the device finish with it first.
        request._start_cancel()
        while not request.done():
            with contextlib.suppress(asyncio.CancelledError):
                yield from _until_done(request)
        request.cancel()  # Accepts the cancellation, so that close() does not report it.
        raise
    return request.wait()
