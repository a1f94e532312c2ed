import ctypes
import errno
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, fork, in_new_process, noise, run_python

import tensorferry as ferry


def test_threads_write_adjacent_unaligned_records(engine, path):
    records = [noise(10_001, seed) for seed in range(200)]

    def round_trip(index):
        into = bytearray(10_001)
        file.write(records[index], index * 10_001)
        file.read(into, index * 10_001).wait()
        return into

    with ferry.File(path, "w", engine=engine) as file, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, range(200))) == records
    assert path.read_bytes() == b"".join(records)


def test_close_racing_with_writes_loses_none_that_it_accepted(engine, path):
    def write_until_closed(file, first, running):
        accepted = []
        with pytest.raises(ValueError, match="closed"):
            for index in range(first, sys.maxsize, 3):
                accepted.append((index, file.write(b"x" * 4096, index * 4096)))
                running.set()
                if len(accepted) > 32:  # Bounds the backlog, but never lets it run dry.
                    accepted[-32][1].wait()
        return accepted

    with ThreadPoolExecutor(5) as pool:
        for _ in range(10):
            file, running = ferry.File(path, "w", engine=engine), threading.Event()
            writers = [pool.submit(write_until_closed, file, i, running) for i in range(3)]
            running.wait()
            for closer in [pool.submit(file.close) for _ in range(2)]:
                closer.result()
            contents = path.read_bytes()
            for index, request in (item for writer in writers for item in writer.result()):
                assert request.wait(0) == 4096
                assert contents[index * 4096 : (index + 1) * 4096] == b"x" * 4096


@in_new_process
def test_sync_ends_while_another_thread_keeps_the_queue_full(device, path):
    def keep_writing():
        while not stop.is_set():
            queued.append(file.write(bytes(4096)))
            if len(queued) > 20:
                backlogged.set()
                queued.pop(0).wait()

    device.delay_us = 10_000
    queued, backlogged, stop = [], threading.Event(), threading.Event()
    with ferry.File(path, "w") as file, ThreadPoolExecutor(2) as pool:
        writer = pool.submit(keep_writing)
        try:
            backlogged.wait()
            earlier = list(queued)
            pool.submit(file.sync).result(timeout=30)
            assert all(request.done() for request in earlier)
        finally:
            stop.set()
        writer.result()


def test_engine_closed_while_files_are_being_opened(backend, path):
    def read_until_closed(engine, running):
        with pytest.raises(ValueError, match="closed"):
            while True:
                assert ferry.read(path, bytearray(2), engine=engine) == b"ok"
                running.set()

    path.write_bytes(b"ok")
    with ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            engine, running = ferry.Engine(backend=backend), threading.Event()
            readers = [pool.submit(read_until_closed, engine, running) for _ in range(3)]
            running.wait()
            engine.close()
            for reader in readers:
                reader.result()


def test_many_threads_wait_for_one_request(path):
    with ferry.File(path, "w") as file, ThreadPoolExecutor(4) as pool:
        request = file.write(bytes(32 * MIB))
        assert list(pool.map(request.wait, [None] * 4)) == [32 * MIB] * 4


@in_new_process
def test_workers_finish_while_the_gil_is_held(device, path):
    sleep_holding_the_gil = ctypes.PyDLL(None).usleep
    with ferry.File(path, "w") as file:
        with device.stall():
            requests = [file.write(bytearray(MIB)) for _ in range(8)]
            sys.setswitchinterval(1000)
        for _ in range(30_000):
            if requests[-1].done():
                break
            sleep_holding_the_gil(1000)
        assert requests[-1].done()


def test_exit_with_daemon_threads_still_transferring(path):
    code = """
        import sys, threading, tensorferry
        running = threading.Barrier(3)
        def rewrite():
            tensorferry.write(sys.argv[1], b"x" * 100_001)
            running.wait()
            while True:
                tensorferry.write(sys.argv[1], b"x" * 100_001, durable=False)
                tensorferry.read(sys.argv[1], bytearray(100_001))
        for _ in range(2):
            threading.Thread(target=rewrite, daemon=True).start()
        running.wait()
        """
    child = run_python(code, path)
    assert (child.returncode, child.stderr) == (0, "")
    assert path.read_bytes() == b"x" * 100_001


def test_child_uses_engines_readers_and_buffers(engine, tmp_path, path):
    data = noise(4 * MIB)
    ferry.write(path, data)
    inherited = ferry.read(path, ferry.empty(len(data)))

    def child():
        assert bytes(inherited) == data
        inherited[:] = bytes(len(data))
        reader.read(inherited).wait()
        for name, each in [("default", None), ("inherited", engine)]:
            ferry.write(tmp_path / name, inherited, engine=each)
        inherited[0] ^= 1
        reader.close()
        engine.close()

    with ferry.File(path, engine=engine) as reader:
        fork(child)()
        assert bytes(inherited) == data
        assert reader.read(inherited).wait() == len(data)
    assert (tmp_path / "default").read_bytes() == (tmp_path / "inherited").read_bytes() == data


@in_new_process
def test_child_gets_errors_for_the_parents_writes(device, path):
    def child():
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ECANCELED):
            request.wait()
        with pytest.raises((OSError, ValueError), match="fork"):
            file.write(b"child")

    data = noise(MIB)
    with ferry.File(path, "w") as file:
        with device.stall():
            request = file.write(data)
            device.wait_until_busy()
            fork(child)()
            if (pid := os.fork()) == 0:
                device.stalled = False
                os.dup2(os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), 2)
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
        assert request.wait() == MIB
    assert path.read_bytes() == data
    assert path.with_suffix(".log").read_text() == ""


@in_new_process
def test_fork_while_other_threads_are_transferring(backend, path):
    def read_back():
        assert ferry.read(path, bytearray(len(data)), engine=engine) == data

    def keep_reading():
        while not stop.is_set():
            read_back()

    data, engine, stop = noise(300_001), ferry.Engine(backend=backend), threading.Event()
    ferry.write(path, data)
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for _ in range(20):
                fork(read_back)()
        finally:
            stop.set()
        for reader in readers:
            reader.result()
