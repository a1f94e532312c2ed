"""Waiting, cancelling, Ctrl-C, and how long a request holds its memory."""

import errno
import os
import signal
import threading
import tracemalloc

import pytest
from support import MIB, count_descriptors, eventually, in_new_process, is_borrowed, noise

import tensorferry as ferry


@in_new_process
def test_time_out_leaves_the_request_running(device, path):
    with ferry.File(path, "w") as file:
        with device.stall():
            request = file.write(bytes(MIB))
            for timeout in [0, 0.01, 0.12]:
                with pytest.raises(TimeoutError):
                    request.wait(timeout=timeout)
            assert not request.done()
        assert request.wait() == request.wait(0) == MIB
        assert request.done()
        assert request.cancel() is False
        assert request.wait() == MIB


@in_new_process
def test_cancel_returns_once_the_device_has_let_go(device, path):
    ferry.write(path, b"\1" * 32 * MIB, durable=False)
    into = ferry.empty(32 * MIB)
    engine = ferry.Engine(backend="threads", direct=True, queue_depth=2, block_size="64K")
    with ferry.File(path, engine=engine) as file, device.stall():
        request = file.read(into)
        device.wait_until_busy()
        threading.Timer(0.2, setattr, (device, "stalled", False)).start()
        assert request.cancel() is True
        assert (device.stalled, device.held_transfers, request.done()) == (0, 0, True)
        into[:] = bytes(len(into))
    assert 1 not in bytes(into)
    assert engine.stats()["read_bytes"] < len(into)
    assert request.cancel() is True
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ECANCELED):
        request.wait()


@in_new_process
def test_cancelled_write_that_never_began_changes_nothing(device, path):
    with ferry.File(path, "w") as file, device.stall():
        file.write(b"a" * 8192)
        assert file.write(b"b" * 8192).cancel() is True
    assert path.read_bytes() == b"a" * 8192


@pytest.mark.parametrize("call", ["wait", "cancel", "sync", "close"])
@in_new_process
def test_waiting_releases_the_gil_and_yields_to_ctrl_c(device, path, call):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    source = bytearray(MIB)
    with ferry.File(path, "w") as file:
        with device.stall():
            request = file.write(source)
            device.wait_until_busy()
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                getattr(request if call in ("wait", "cancel") else file, call)()
            assert is_borrowed(source)
            assert not file.closed
        assert request.cancel() if call == "cancel" else request.wait() == MIB


@in_new_process
def test_dropped_request_holds_its_buffer_just_until_it_finishes(device, path):
    source = bytearray(noise(MIB))
    with ferry.File(path, "w") as file:
        with device.stall():
            file.write(source)
            assert is_borrowed(source)
        eventually(lambda: not is_borrowed(source))
    assert path.read_bytes() == source


@pytest.mark.parametrize("finish", ["wait", "sync", "close"])
def test_buffer_is_free_as_soon_as_the_caller_knows(path, finish):
    source = bytearray(4096)
    for _ in range(50):
        with ferry.File(path, "w") as file:
            request = file.write(source)
            getattr(request if finish == "wait" else file, finish)()
            assert not is_borrowed(source)


def test_dropped_file_finishes_its_writes_and_closes(path):
    data = noise(8 * MIB)
    ferry.write(path, b"starts the default engine")
    descriptors = count_descriptors()
    ferry.File(path, "w").write(data)
    assert path.read_bytes() == data
    request = ferry.File(path).read(into := bytearray(len(data)))
    assert request.wait() == len(data)
    assert into == data
    assert count_descriptors() == descriptors


@in_new_process
def test_100_000_requests_in_flight_leave_nothing_behind(device, path):
    count = 100_000
    data, into = noise(count), memoryview(bytearray(count))
    tracemalloc.start()
    with ferry.File(path, "w", engine=ferry.Engine(backend="threads", direct=False)) as file:
        with device.stall():
            file.write(data)
            for index in range(count):
                file.read(into[index : index + 1], index)
        file.sync()
        eventually(lambda: tracemalloc.get_traced_memory()[0] < MIB)
    assert into == data


@in_new_process
def test_progress_moves_within_one_long_request(device, path):
    device.delay_us, heard = 20_000, set()
    engine = ferry.Engine(backend="threads", threads=1, queue_depth=1, block_size="64K")
    ferry.write(path, ferry.empty(2 * MIB), engine=engine, progress=lambda done, _: heard.add(done))
    assert len(heard - {0, 2 * MIB - 1, 2 * MIB}) >= 1


@in_new_process
def test_progress_lets_a_watchdogs_timeout_through(device, path):
    def give_up(*_):
        device.stalled = False
        raise TimeoutError("watchdog")

    signal.signal(signal.SIGALRM, give_up)
    device.stalled = True
    with pytest.raises(TimeoutError, match="watchdog"):
        ferry.write(
            path, bytes(MIB), progress=lambda *_: signal.setitimer(signal.ITIMER_REAL, 0.03)
        )
