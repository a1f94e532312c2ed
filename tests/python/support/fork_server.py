"""A process for each test, forked from one that has imported torch and never started an engine.

That saves the seconds of importing, but suits no test that measures memory or watches the exit.
system_calls.c is preloaded, and does nothing until it is told to.
"""

import functools
import importlib
import inspect
import multiprocessing.forkserver
import os
from pathlib import Path
from unittest import mock

from support import Controls

_CONTEXT = multiprocessing.get_context("forkserver")


def start(library):
    _CONTEXT.set_forkserver_preload(["saves", "torch._dynamo"])
    variables = {k: v for k, v in os.environ.items() if not k.startswith("TENSORFERRY_")}
    for name, first in [("LD_PRELOAD", library), ("PYTHONPATH", Path(__file__).parent)]:
        variables[name] = ":".join(filter(None, [str(first), variables.get(name)]))
    with mock.patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}, clear=True):
        multiprocessing.forkserver.ensure_running()


def _run(module, name, arguments):
    del os.environ["LD_PRELOAD"]
    test = getattr(importlib.import_module(module), name).__wrapped__
    if "calls" in inspect.signature(test).parameters:
        os.environ.update(
            TENSORFERRY_BACKEND="threads", TENSORFERRY_THREADS="1", TENSORFERRY_QUEUE_DEPTH="1"
        )
        arguments["calls"] = Controls("calls")
    test(**arguments)


def in_forked_process(test):
    """An argument named `calls` gets the controls of system_calls.c."""

    @functools.wraps(test)
    def launch(fork_server, **arguments):
        child = _CONTEXT.Process(target=_run, args=(test.__module__, test.__name__, arguments))
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        assert child.exitcode == 0

    names = [name for name in inspect.signature(test).parameters if name != "calls"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    launch.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind) for name in ("fork_server", *names)]
    )
    return launch
