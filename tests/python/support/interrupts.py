"""Standing in for a signal handler at every line of a call, one after another."""

import contextlib
import os
import signal
import sys
import threading
from concurrent import futures
from pathlib import Path

import tensorferry

# The package, and the parts of the standard library that would run on its behalf with locks held.
TRACED = (
    f"{Path(tensorferry.__file__).parent}{os.sep}",
    contextlib.__file__,
    threading.__file__,
    str(Path(futures.__file__).parent),
)


def _is_being_collected(frame):
    """Python itself reports and drops an exception in a finalizer."""
    while frame:
        code = frame.f_code
        if code.co_name == "__del__" or code.co_filename.endswith("weakref.py"):
            return True
        frame = frame.f_back
    return False


def _trace(call, visit):
    """Call visit(place) before each line. A context manager's lines count once for each use."""

    def on_line(frame, event, argument):
        if event == "exception" and argument[0] is GeneratorExit:
            return None
        if event == "line" and not _is_being_collected(frame):
            code, caller = frame.f_code, frame.f_back
            use = code.co_name in ("__enter__", "__exit__") and (caller.f_code, caller.f_lineno)
            visit((code.co_filename, frame.f_lineno, use))
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(TRACED) else None)
    try:
        call()
    finally:
        sys.settrace(previous)


def at_every_line(call, handler, *, skipping=()):
    """Repeat `call`, with `handler` run at one new place each time, until none is left.

    Yields the place, and what the call raised or None. The exception and its frames are alive
    meanwhile, as they are in an except block or at an interactive prompt. `skipping` names files
    or folders that other tests cover.
    """
    visited = set()
    while True:
        chosen = []

        def visit(place, chosen=chosen):
            if not (chosen or place in visited or any(each in place[0] for each in skipping)):
                visited.add(place)
                chosen.append(f"{place[0]}:{place[1]}")
                handler()

        raised = [None]
        try:
            _trace(call, visit)
        except BaseException as error:
            raised[0] = error
        if not chosen:
            assert raised == [None]
            assert len(visited) >= 4
            return
        yield chosen[0], raised.pop()


def through_every_line(call, handler):
    """Quicker, for a handler that changes nothing: one call, with `handler` run at every place."""
    visited = set()

    def visit(place):
        if place not in visited:
            visited.add(place)
            with noting(f"{place[0]}:{place[1]}"):
                handler()

    _trace(call, visit)
    assert len(visited) >= 4


def press_ctrl_c():
    raise KeyboardInterrupt


@contextlib.contextmanager
def handling(number, handler):
    """Gives a function that sends the signal. The handler's own lines are not traced."""

    def untraced(*_):
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            handler()
        finally:
            sys.settrace(trace)

    previous = signal.signal(number, untraced)
    try:
        yield lambda: signal.raise_signal(number)
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def noting(place):
    try:
        yield
    except BaseException as error:
        error.add_note(f"after an interruption at {place}")
        raise
