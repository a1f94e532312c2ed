"""The window that every read-ahead and write-behind goes through."""

import errno
import threading
import zlib
from contextlib import closing
from functools import partial

import pytest
from interrupts import at_every_line, noting, press_ctrl_c
from support import KIB, MIB, eventually, in_new_process, is_borrowed, noise

import tensorferry as ferry
from tensorferry._io.batch import Batcher, Checksum, in_groups
from tensorferry._io.window import Window, buffers, read_ahead

PIECE = 64 * KIB


@pytest.fixture
def file(path):
    path.write_bytes(noise(10 * PIECE))
    with ferry.File(path) as opened:
        yield opened


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_batches_retire_in_order_and_only_beyond_the_depth(file, depth):
    retired = []
    with Window(depth) as window:
        for number in range(6):
            requests = [file.read(bytearray(PIECE)) for _ in range(number % 3)]
            window.add(requests, size=number, then=[partial(retired.append, number)])
            assert retired + window.sizes == list(range(number + 1))
            assert len(window) == min(number + 1, depth)
        window.then(partial(retired.append, "last"))
        assert ("last" in retired) == (depth == 0)
        window.drain()
    assert retired == [*range(6), "last"]


@pytest.mark.parametrize("ahead", [0, 1, 3, 20])
def test_read_ahead_reuses_a_buffer_only_when_its_reader_has_finished(file, ahead):
    started, spare = [], buffers(PIECE, ahead)

    def reads():
        for number in range(10):
            started.append(buffer := next(spare))
            yield [file.read(buffer, number * PIECE)], buffer

    pieces = []
    for buffer in read_ahead(reads(), ahead):
        assert len(started) == min(len(pieces) + 1 + ahead, 10)
        file.sync()
        pieces.append(bytes(buffer))
    assert b"".join(pieces) == noise(10 * PIECE)
    assert len(set(map(id, started))) == min(ahead + 1, 10)


def test_a_failure_is_raised_in_its_turn_and_no_later_action_runs(file):
    retired, last = [], bytearray(PIECE)

    def run():
        with Window() as window:
            for into, offset in (bytearray(1), 0), (bytearray(1), MIB), (last, 0):
                window.add([file.read(into, offset)], then=[partial(retired.append, offset)])
            window.drain()

    with pytest.raises(EOFError):
        run()
    assert retired == [0]
    assert not is_borrowed(last)


def test_requests_are_kept_when_starting_a_later_one_fails(file):
    into = bytearray(PIECE)
    with pytest.raises(TypeError), Window() as window:
        window.add(file.read(each) for each in (into, "not memory"))
    assert not is_borrowed(into)


def test_a_window_cannot_drop_its_work_silently(file):
    with pytest.raises(AssertionError, match="drained"), Window() as window:
        window.add([file.read(bytearray(1))])


def test_ctrl_c_leaves_nothing_that_was_added_running(file):
    targets = [bytearray(PIECE) for _ in range(4)]

    def run():
        with Window(2) as window:
            for into in targets:
                window.add(map(file.read, [into]), then=[int])
            window.drain()

    for place, error in at_every_line(run, press_ctrl_c):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt)
            assert not any(map(is_borrowed, targets))


@in_new_process
def test_closing_read_ahead_waits_until_the_device_has_let_go(device, path):
    ferry.write(path, noise(MIB), durable=False)
    into = bytearray(MIB)
    with ferry.File(path, engine=ferry.Engine(backend="threads", direct=True)) as file:
        with device.stall():
            reads = [([], "first"), ([file.read(into)], "second")]
            device.wait_until_busy()
            with closing(read_ahead(reads, 1)) as values:
                assert next(values) == "first"
                threading.Timer(0.2, setattr, (device, "stalled", False)).start()
            assert (device.stalled, device.held_transfers) == (0, 0)
        assert not is_borrowed(into)


@in_new_process
def test_retire_done_does_not_wait(device, path):
    with ferry.File(path, "w") as file, Window() as window:
        with device.stall():
            window.add([], size=1)
            window.add([file.write(bytes(MIB))], size=2)
            window.add([], size=3)
            window.retire_done()
            assert window.sizes == [2, 3]
        window.drain()


@in_new_process
def test_the_store_does_not_raise_an_abandoned_failure_again(device, tmp_path):
    with ferry.Store(tmp_path) as store:
        device.errno = errno.EIO
        with pytest.raises(OSError, match="Input/output"), Window() as window:
            requests = [store.put(key, bytes(MIB)) for key in range(3)]
            eventually(lambda: all(request.done() for request in requests))
            window.add(requests)
            window.drain()
        device.errno = 0


def test_a_batcher_checksums_ranges_across_batches(path):
    data, written, read, heard = noise(5 * PIECE), Checksum(), Checksum(), []
    into = memoryview(bytearray(len(data)))
    with ferry.File(path, "w") as file, Batcher(file, 1, writes=True) as writes:
        writes.append(b"unchecked", len(data), 9, None)
        for at in range(0, len(data), PIECE):
            writes.append(data[at : at + PIECE], at, PIECE, written)
            if writes.size > PIECE * 2:
                writes.submit()
        writes.drain()
    with ferry.File(path) as file, Batcher(file, 1) as reads:
        for at in range(0, len(data), PIECE):
            reads.submit()
            reads.append(into[at : at + PIECE], at, PIECE, read)
            reads.then(lambda: heard.append(read.value))
        reads.drain()
    assert path.read_bytes() == bytes(into) + b"unchecked" == data + b"unchecked"
    assert heard == [zlib.crc32(data[: n * PIECE]) for n in range(1, 6)]
    assert written.value == zlib.crc32(data)


def test_groups_keep_within_both_limits():
    sizes = [9, 1, 1, 1, 1, 4, 1, 0]
    assert list(in_groups(sizes, int, 5, 3)) == [[9], [1, 1, 1], [1, 4], [1, 0]]
    assert list(in_groups([], int, 5)) == []
