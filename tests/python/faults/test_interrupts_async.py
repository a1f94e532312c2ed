"""async_save's queue and futures, and the extension's waits, under signal handlers."""

import asyncio
import itertools
import logging
import os
import random
import signal
import threading
import time
from concurrent import futures

import pytest
from interrupts import at_every_line, handling, noting, press_ctrl_c
from saves import KINDS, ours, tensors
from support import MIB, eventually, in_new_process, run_python

import tensorferry as ferry
from tensorferry.torch._background import queue


class Gate:
    """A progress callback that keeps saves under way until it is opened."""

    def __init__(self):
        self.is_open = False

    def __call__(self, done, total):
        eventually(lambda: self.is_open)


def assert_idle():
    eventually(lambda: not queue._queue.saves)
    assert not queue._queue.calls


@pytest.mark.parametrize("raises", [False, True])
def test_every_line_of_a_call_that_waits_for_room(tmp_path, monkeypatch, raises):
    path, numbers, started, gates = tmp_path / "a.safetensors", itertools.count(), [], []
    wait = queue.Latch.wait

    def open_and_wait(latch, timeout=None):
        gates[-1].is_open = True
        return wait(latch, timeout)

    def start(target, progress=None):
        started.append(ours.async_save(tensors(next(numbers)), target, progress=progress))

    def fill_the_queue():
        gates.append(Gate())
        start(tmp_path / "b.safetensors", gates[-1])
        start(tmp_path / "c.safetensors", gates[-1])

    def handler():
        start(tmp_path / "d.safetensors")
        for future in started:
            future.result()

    monkeypatch.setattr(queue.Latch, "wait", open_and_wait)
    fill_the_queue()
    for place, error in at_every_line(lambda: start(path), press_ctrl_c if raises else handler):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt) if raises else error is None
            while started:
                started.pop().result()
            assert_idle()
            fill_the_queue()
    assert_idle()


def test_handlers_nest_deeper_than_there_is_room(tmp_path):
    class SavesWhenPickled:
        def __init__(self, depth):
            self.depth = depth

        def __reduce__(self):
            if self.depth:
                ours.async_save(SavesWhenPickled(self.depth - 1), tmp_path / str(self.depth))
            return int, (self.depth,)

    ours.async_save(SavesWhenPickled(4), tmp_path / "5").result()
    assert [ours.load(tmp_path / str(n + 1), weights_only=False) for n in range(5)] == [*range(5)]


USES = {
    "result": lambda future: future.result(),
    "polling": lambda future: [future.done(), future.running(), repr(future), future.cancel()],
    "callback": lambda future: future.add_done_callback(id),
    "wait": lambda future: futures.wait([future], timeout=0.001),
}


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("use", USES)
def test_every_line_of_a_futures_use(path, use, raises):
    def start():
        gate, called = Gate(), []
        future = ours.async_save(1, path, progress=gate)
        future.add_done_callback(called.append)
        return gate, future, called

    def call():
        gate.is_open = use == "result"
        USES[use](future)

    def finish():
        gate.is_open = True
        assert future.result() is None

    gate, future, called = start()
    for place, error in at_every_line(call, press_ctrl_c if raises else finish):
        with noting(place):
            # An interrupted threading.Condition may complain that it has lost its lock.
            assert isinstance(error, KeyboardInterrupt | RuntimeError) if raises else error is None
            finish()
            eventually(called.__len__)
            gate, future, called = start()
    finish()


def test_the_future_works_with_the_standard_library(tmp_path):
    async def awaited():
        return await asyncio.wrap_future(ours.async_save(1, tmp_path / "awaited"))

    gate = Gate()
    slow = ours.async_save(1, tmp_path / "slow", progress=gate)
    failing = ours.async_save(1, tmp_path / "absent" / "failing")
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    assert futures.wait([slow, failing], return_when=futures.FIRST_EXCEPTION) == ({failing}, {slow})
    assert isinstance(failing.exception(), FileNotFoundError)
    daemons = []
    slow.add_done_callback(lambda _: daemons.append(threading.current_thread().daemon))
    gate.is_open = True
    assert set(futures.as_completed([slow, failing])) == {slow, failing}
    assert asyncio.run(awaited()) is None
    eventually(lambda: daemons == [False])


def test_a_failure_reaches_a_handler_that_interrupted_logging(tmp_path, caplog):
    with caplog.handler.lock, pytest.raises(FileNotFoundError):
        ours.async_save(1, tmp_path / "absent" / "lost").result()
    eventually(lambda: [record.levelno for record in caplog.records] == [logging.ERROR])


@in_new_process
def test_real_signals_at_random_moments(tmp_path):
    path, chance, armed, saved = tmp_path / "main", random.Random(0), [], []

    def handler(*_):
        if armed and armed.pop():
            raise KeyboardInterrupt
        ours.async_save(len(saved), tmp_path / "handler").result()
        saved.append(ours.load(tmp_path / "handler"))

    signal.signal(signal.SIGALRM, handler)
    for turn in range(300):
        try:
            armed.append(turn % 3)
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-3))
            while armed:
                ours.async_save(turn, path)
        except KeyboardInterrupt:
            pass
    assert saved == list(range(100))
    KINDS["async"].save(path, 7)
    assert KINDS["async"].load(path) == 7
    assert_idle()
    assert sorted(os.listdir(tmp_path)) == ["handler", "main"]


@in_new_process
def test_a_handler_saves_during_the_extensions_waits(tmp_path, device):
    main, ran = threading.main_thread().ident, []

    def interrupt():
        device.wait_until_busy()
        time.sleep(0.01)
        signal.pthread_kill(main, signal.SIGUSR1)

    def handler():
        device.stalled = False
        for other in ("whole", "writer", "zip", "async"):
            KINDS[other].save(tmp_path / "handler", len(ran))
            assert KINDS[other].load(tmp_path / "handler") == len(ran)
        ran.append(None)

    def while_stalled(call, *arguments):
        before, device.stalled = len(ran), True
        threading.Thread(target=interrupt).start()
        result = call(*arguments)
        assert len(ran) == before + 1
        return result

    def put():
        with ferry.Store(tmp_path) as store:
            store.put("key", bytes(MIB))

    def write():
        with ferry.File(tmp_path / "file", "w") as file:
            file.write(bytes(MIB))

    with handling(signal.SIGUSR1, handler):
        for name in ("whole", "writer", "numpy", "safetensors", "zip", "async", "dcp"):
            while_stalled(KINDS[name].save, tmp_path / name, 5)
            assert while_stalled(KINDS[name].load, tmp_path / name) == 5
        while_stalled(put)
        while_stalled(write)


def test_a_first_save_imports_nothing(tmp_path):
    """A handler's save would find that module half made."""
    code = """
        import os, sys, tensorferry, torch
        os.chdir(sys.argv[1])

        def check(save):
            before = set(sys.modules)
            save()
            assert set(sys.modules) == before, set(sys.modules) - before

        check(lambda: tensorferry.write("a", torch.ones(3)))
        import tensorferry.numpy, tensorferry.torch as ft
        check(lambda: tensorferry.numpy.save_file({"a": torch.ones(3).numpy()}, "a"))
        for save in (ft.save, ft.save_file, lambda *a: ft.async_save(*a).result()):
            check(lambda: save({"a": torch.ones(3)}, "a"))
        """
    child = run_python(code, tmp_path)
    assert child.returncode == 0, child.stderr


def test_a_save_while_torch_is_half_imported(path):
    code = """
        import sys, types, tensorferry
        sys.modules["torch"] = types.ModuleType("torch")

        class OnlyDLPack:
            __dlpack__ = tensorferry.empty(5).__dlpack__

        tensorferry.write(sys.argv[1], OnlyDLPack())
        """
    child = run_python(code, path)
    assert (child.returncode, child.stderr, path.stat().st_size) == (0, "", 5)
