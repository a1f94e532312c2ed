"""tensorferry.Writer."""

import errno
import gzip
import io
import os
import pickle
import random
import signal
import threading
import zipfile

import pytest
from support import KIB, MIB, fork, in_new_process, memory_status, noise, require, run_python

import tensorferry as ferry

SMALL_RING = {"buffer_size": 8 * KIB, "buffers": 2}


def assert_untouched(path):
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("ring", [{}, SMALL_RING, {"buffer_size": "1M", "buffers": 3}])
def test_writes_of_any_size_arrive_in_order(path, engine, ring):
    path.write_bytes(b"old")
    sizes = [0, 1, 511, 4096, 4097, 8 * KIB, 300_001, 3 * MIB + 5, *range(200)]
    random.Random(1).shuffle(sizes)
    pieces = [noise(size, size) for size in sizes]
    with ferry.Writer(path, engine=engine, **ring) as out:
        for piece in pieces:
            changing = bytearray(piece)
            assert out.write(changing) == len(piece)
            changing[:] = b""
        out.flush()
        assert out.tell() == sum(sizes)
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"".join(pieces)


def test_is_a_binary_file_object(path):
    out = ferry.Writer(path)
    assert isinstance(out, io.BufferedIOBase)
    assert (out.writable(), out.readable(), out.seekable(), out.closed) == (1, 0, 0, 0)
    assert (out.name, out.mode) == (str(path), "wb")
    for unsupported in (out.read, out.fileno, lambda: out.seek(0)):
        with pytest.raises(io.UnsupportedOperation):
            unsupported()
    with pytest.raises(TypeError):
        out.write("text")
    out.writelines([b"a", b"b"])
    out.close()
    out.close()
    assert (out.closed, path.read_bytes()) == (True, b"ab")
    for call in (lambda: out.write(b""), out.flush, out.tell, out.__enter__):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_nothing_written_is_an_empty_file(path):
    ferry.Writer(path).close()
    assert path.read_bytes() == b""


def test_serializers_accept_it(path):
    torch, numpy = require("torch"), require("numpy")
    array = numpy.arange(600_000.0).reshape(1000, 600)
    for save, load in [
        (lambda f: torch.save(torch.from_numpy(array), f), torch.load),
        (lambda f: pickle.dump(array, f, protocol=5), pickle.load),
        (lambda f: pickle.dump(array.T, f, protocol=5), lambda f: pickle.load(f).T),
        (lambda f: numpy.save(f, array), numpy.load),
        (lambda f: numpy.savez(f, a=array), lambda f: numpy.load(f)["a"]),
    ]:
        with ferry.Writer(path) as out:
            save(out)
        with path.open("rb") as file:
            assert (numpy.asarray(load(file)) == array).all()


def test_other_file_objects_stack_on_it(path):
    with ferry.Writer(path) as out, gzip.open(out, "wt") as text:
        text.write("héllo")
    assert gzip.decompress(path.read_bytes()).decode() == "héllo"
    with ferry.Writer(path) as out, zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a", b"b")
    assert zipfile.Path(path, "a").read_bytes() == b"b"


def test_strided_tensors_are_written_by_value_between_other_writes(path):
    torch = require("torch")
    tensor = torch.arange(70_000, dtype=torch.int32).view(700, 100)
    pieces = [tensor[0, :3], tensor.T, tensor[1, :1], tensor[:2, ::7], tensor[:3, ::9], tensor]
    with ferry.Writer(path, **SMALL_RING) as out:
        assert [out.write(piece) for piece in pieces] == [piece.nbytes for piece in pieces]
    assert path.read_bytes() == b"".join(piece.numpy().tobytes() for piece in pieces)


def test_an_object_that_cannot_be_pickled_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="pickle"), ferry.Writer(path, **SMALL_RING) as out:
        pickle.dump([bytes(MIB), threading.Lock()], out)
    assert out.closed
    assert_untouched(path)


def test_one_that_is_never_closed_is_discarded_aloud(path):
    path.write_bytes(b"old")
    with pytest.warns(RuntimeWarning, match="data.bin.*not saved"):
        ferry.Writer(path).write(b"new")
    child = run_python("import sys, tensorferry; out = tensorferry.Writer(sys.argv[1])", path)
    assert "not saved" in child.stderr
    assert_untouched(path)


@pytest.mark.parametrize(
    "option", [{"buffers": 1}, {"buffers": 2**40}, *({"buffer_size": n} for n in (0, -1, 5, "2G"))]
)
def test_bad_options(path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ferry.Writer(path, **option)


def test_writes_from_threads_stay_whole(path):
    size = 300_001
    with ferry.Writer(path, **SMALL_RING) as out:
        threads = [threading.Thread(target=out.write, args=[bytes([n]) * size]) for n in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    data = path.read_bytes()
    records = sorted(data[at : at + size] for at in range(0, len(data), size))
    assert records == [bytes([n]) * size for n in range(6)]


@in_new_process
def test_a_full_disk_is_reported_and_nothing_is_published(path, device):
    path.write_bytes(b"old")
    for size, fault in [(MIB, "errno"), (5, "errno"), (5, "fsync_errno")]:
        setattr(device, fault, errno.ENOSPC)
        out = ferry.Writer(path, **SMALL_RING)
        if size > 5:
            with pytest.raises(OSError):
                out.write(bytes(size))
            with pytest.raises(OSError):
                out.flush()
        else:
            out.write(bytes(size))
        with pytest.raises(OSError) as caught:
            out.close()
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
        assert out.closed
        setattr(device, fault, 0)
        assert_untouched(path)


@in_new_process
def test_an_interrupted_write_is_never_published(path, device):
    path.write_bytes(b"old")
    out = ferry.Writer(path, **SMALL_RING)

    def interrupt(*_):
        device.stalled = False
        with pytest.raises(RuntimeError, match="reentrant"):
            out.write(b"from the handler")
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    device.stalled = True
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        out.write(bytes(MIB))
    with pytest.raises(OSError) as caught:
        out.close()
    assert caught.value.errno == errno.ECANCELED
    assert_untouched(path)


@in_new_process
def test_a_forked_child_is_refused_and_does_no_harm(path, device):
    def child():
        for call in (lambda: out.write(b"child"), out.close):
            with pytest.raises(ValueError, match="fork"):
                call()

    with ferry.Writer(path, **SMALL_RING) as out:
        fork(child)()
        with device.stall():
            busy = threading.Thread(target=out.write, args=[noise(MIB)])
            busy.start()
            device.wait_until_busy()
            fork(child)()
        busy.join()
    assert path.read_bytes() == noise(MIB)


@in_new_process
def test_its_buffers_fit_the_staging_limit_and_go_at_close(path):
    piece = noise(MIB + 1)
    with ferry.Engine(staging_bytes="8M") as engine:
        ferry.write(path, piece * 9, engine=engine)
        before = memory_status("VmRSS")
        with ferry.Writer(path, engine=engine, durable=False) as out:
            for _ in range(64):
                out.write(piece)
            held = memory_status("VmRSS")
        assert held - before < 16 * MIB
        assert held - memory_status("VmRSS") > 7 * MIB
