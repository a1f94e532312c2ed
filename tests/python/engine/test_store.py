"""ferry.Store. Orderings and failing calls are tested in C, in test_store.c."""

import asyncio
import contextlib
import errno
import os
import random
import resource
import signal
import sys
import tempfile
import threading
from collections import deque
from pathlib import Path

import pytest
from support import KIB, MIB, fork, in_new_process, is_borrowed, missing, noise, require

import tensorferry as ferry


@pytest.fixture
def store(tmp_path):
    with ferry.Store(tmp_path) as store:
        yield store


def value_of(store, key):
    into = bytearray(store.nbytes(key))
    assert store.get(key, into).wait() == len(into)
    return into


def disk_bytes_in(directory):
    """What the kernel says that this process's unnamed files there take."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if Path(os.readlink(link)).parent == directory:
                total += link.stat().st_blocks * 512
    return total


def directories(parent, count):
    made = [parent / f"drive{i}" for i in range(count)]
    for each in made:
        each.mkdir()
    return made


def test_values_of_any_size_from_any_address(tmp_path, engine):
    data = memoryview(noise(3 * MIB))
    sizes = [0, 1, 511, 4096, 4097, 40_000, 256 * KIB, 2 * MIB + 1]
    with ferry.Store(directories(tmp_path, 3), engine=engine) as store:
        for size in sizes:
            assert store.put(size, data[3 : 3 + size]).wait() == size
        for size in sizes:
            assert value_of(store, size) == data[3 : 3 + size]
        assert store.stats()["live_bytes"] == sum(sizes)


def test_keys(store):
    keys = ["", "1", b"1", 1, -(2**70), ("layer", 1, (b"m",)), "(1,)", (1,), "\udc80\0é"]
    for number, key in enumerate(keys):
        store.put(key, bytes([number]))
    assert (list(store), len(store)) == (keys, len(keys))
    assert [value_of(store, key)[0] for key in keys] == list(range(len(keys)))
    assert (require("numpy").int64(1),) in store
    del store[1]
    assert 1 not in store and "1" in store
    for bad, error in [(1.5, TypeError), (("a", None), TypeError), ("k" * 4096, ValueError)]:
        with pytest.raises(error, match="a key"):
            store.put(bad, b"")


def test_unknown_key_and_wrong_size(store):
    into = bytearray(7)
    for use in (store.nbytes, store.__delitem__, lambda key: store.get(key, into)):
        with pytest.raises(KeyError) as caught:
            use(("no", 1))
        assert caught.value.args == (("no", 1),)
    store.put("k", b"12345")
    with pytest.raises(ValueError, match="has 5 bytes, but the destination has 7"):
        store.get("k", into)
    assert not is_borrowed(into)
    with pytest.raises(TypeError):
        store.get("k", b"12345")
    with pytest.raises(TypeError, match="put"):
        store["k"] = b""


def test_ordinary_tensors_go_zero_copy_and_strided_ones_work(tmp_path):
    torch = require("torch")
    tensor = torch.randn(1500, 1001, generator=torch.Generator().manual_seed(0))
    expected = tensor.clone()
    drives = directories(tmp_path, 3)
    with ferry.Engine(direct=True) as engine, ferry.Store(drives, engine=engine) as store:
        store.put("t", tensor).wait()
        store.get("t", tensor.zero_()).wait()
        assert torch.equal(tensor, expected)
        assert engine.stats()["staged_bytes"] <= 16 * KIB
        assert all(0.3 < disk_bytes_in(drive) / tensor.nbytes < 0.4 for drive in drives)

        store.put("t", expected.T)
        store.get("t", tensor.T.zero_()).wait()
        assert torch.equal(tensor, expected)
        assert value_of(store, "t") == expected.T.contiguous().numpy().tobytes()


def test_requests_can_be_awaited(store):
    async def round_trip():
        into = bytearray(MIB)
        await asyncio.gather(store.put("k", noise(MIB)), store.get("k", into))
        return into

    assert asyncio.run(round_trip()) == noise(MIB)


def test_disk_space_follows_the_live_bytes(store, tmp_path):
    rng, data = random.Random(1), memoryview(noise(64 * KIB))
    sizes, keys, requests, worst, live = {}, [], deque(), 0, 0
    for number in range(100_000):
        # The store fills, churns, and shrinks to less than half.
        target = 3000 if number < 80_000 else 1200
        if rng.random() < (0.6 if len(keys) > target else 0.4) and keys:
            at = rng.randrange(len(keys))
            keys[at], keys[-1] = keys[-1], keys[at]
            live -= sizes.pop(keys[-1])
            del store[keys.pop()]
        else:
            keys.append(number)
            live += sizes.setdefault(number, int(2 ** rng.uniform(4, 16)))
            requests.append(store.put(number, data[: sizes[number]]))
        if len(requests) > 16:
            requests.popleft().wait()
        if number > 10_000 and number % 100 == 0:
            worst = max(worst, disk_bytes_in(tmp_path) / live)
    assert 1 < worst <= 1.25
    assert all(value_of(store, key) == data[:size] for key, size in sizes.items())
    for key in keys:
        del store[key]
    assert store.stats()["disk_bytes"] == disk_bytes_in(tmp_path) < 512 * KIB


def test_stores_never_meet_and_a_killed_process_leaves_nothing(store, tmp_path):
    store.put("k", b"parent").wait()

    def use_the_same_directory():
        with pytest.raises(ValueError, match="forked"):
            store.put("k", b"child!")
        own = ferry.Store(tmp_path, "8M")
        assert "k" not in own
        own.put("k", b"child!").wait()
        os.kill(os.getpid(), signal.SIGKILL)

    fork(use_the_same_directory)(-signal.SIGKILL)
    assert value_of(store, "k") == b"parent"
    assert not os.listdir(tmp_path)


def test_closing(tmp_path):
    source = bytearray(MIB)
    with ferry.Store(tmp_path, capacity="4M") as store:
        assert disk_bytes_in(tmp_path) >= 4 * MIB
        request = store.put("k", source)
    assert store.closed and not is_borrowed(source) and disk_bytes_in(tmp_path) == 0
    assert request.wait() == MIB
    store.close()
    for use in (len, list, lambda s: s.put("k", source), lambda s: s.reserve(1)):
        with pytest.raises(ValueError, match="closed"):
            use(store)


def test_bad_directories(tmp_path):
    (tmp_path / "file").touch()
    for name, code in [("missing", errno.ENOENT), ("file", errno.ENOTDIR)]:
        with pytest.raises(OSError) as caught:
            ferry.Store([tmp_path, tmp_path / name])
        assert (caught.value.errno, caught.value.filename) == (code, str(tmp_path / name))
    with pytest.raises(OSError, match=f"reserve {2**55} bytes.*only .* are free") as caught:
        ferry.Store(tmp_path, capacity=2**55)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path))
    for arguments in [([],), ([tmp_path] * 65,), (tmp_path, 0), (tmp_path, -1), (tmp_path, "much")]:
        with pytest.raises(ValueError):
            ferry.Store(*arguments)
    for arguments in [(None,), ([3],), (tmp_path, 1.5)]:
        with pytest.raises(TypeError):
            ferry.Store(*arguments)


def test_read_only_directory(tmp_path):
    def as_an_ordinary_user():
        os.chdir(tmp_path)
        os.mkdir("locked", 0o555)
        os.chmod(".", 0o755)
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError, match=r"swap file.*'locked'"):
            ferry.Store("locked")

    fork(as_an_ordinary_user)()


def test_directory_in_ram_gets_a_warning():
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        missing("a tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        with pytest.warns(RuntimeWarning, match=f"{directory}' is in RAM"):
            store = ferry.Store(directory)
        store.put("k", b"value")
        assert value_of(store, "k") == b"value"


@in_new_process
def test_a_put_without_room_keeps_the_old_value(tmp_path):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with ferry.Store(tmp_path) as store:
        store.put("k", b"old")
        with pytest.raises(OSError, match=f"cannot store {2 * MIB} bytes") as caught:
            store.put("k", bytes(2 * MIB))
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))
        assert value_of(store, "k") == b"old"


@in_new_process
def test_failures_and_interruptions(device, tmp_path):
    store = ferry.Store(tmp_path)
    device.errno = errno.EIO
    with pytest.raises(OSError) as caught:
        store.put("k", bytes(MIB)).wait()
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(tmp_path))
    device.errno = 0
    with pytest.raises(OSError, match="the value was lost"):
        value_of(store, "k")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with device.stall():
        request = store.put("k", noise(MIB))
        with pytest.raises(TimeoutError):
            request.wait(0.01)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            store.close()
    assert value_of(store, "k") == noise(MIB)

    reports = []
    sys.unraisablehook = reports.append
    device.errno = errno.EIO
    store.put("k", bytes(MIB))
    del store, request, caught
    assert [report.exc_value.errno for report in reports] == [errno.EIO]
