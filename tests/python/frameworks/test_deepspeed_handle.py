"""The modules that DeepSpeed's builders hand out, used directly."""

import errno
import os
import random
import resource
import signal
import sys
import tempfile
import threading

import pytest
from support import (
    KIB,
    MIB,
    count_threads,
    eventually,
    fork,
    in_new_process,
    memory_status,
    noise,
    require,
)

torch = require("torch")

from tensorferry.deepspeed import _async_io, _pin_memory, _ranges, _utils  # noqa: E402
from tensorferry.deepspeed._async_io import aio_handle  # noqa: E402

BYTE = torch.empty(0, dtype=torch.uint8)


def tensor_of(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else BYTE


def bytes_of(tensor):
    return tensor.numpy().tobytes()


def locked(data):
    return _pin_memory.new_locked(len(data), BYTE).copy_(tensor_of(data))


@pytest.fixture
def handle():
    pinned = set(_pin_memory._locked)
    yield aio_handle(1024, 2, False, False, 3)
    for address in set(_pin_memory._locked) - pinned:
        _pin_memory.free_locked(address)


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum(link.startswith(str(folder)) for link in links)


@pytest.mark.parametrize("size", [0, 1, 511, 4097, 3 * MIB + 100])
@pytest.mark.parametrize("make", [tensor_of, locked])
def test_any_size_address_and_offset(handle, path, size, make):
    data = noise(size)
    assert handle.sync_pwrite(make(b"x" + data)[1:], path, 777) == 1
    assert path.read_bytes() == (bytes(777) + data if size else b"")
    assert path.stat().st_mode & 0o777 == 0o600
    into = make(bytes(size + 3))[3:]
    assert handle.read(into, str(path), True, 777) == 0
    assert bytes_of(into) == data
    assert handle.wait() == 0


def test_settings_are_reported_back_and_only_raise_the_engines(handle):
    assert (handle.get_block_size(), handle.get_queue_depth(), handle.get_alignment()) == (
        1024,
        2,
        1536,
    )
    assert handle._engine.block_size >= MIB
    large = aio_handle(8 * MIB + 1, 10**6, intra_op_parallelism=8)
    assert (large.get_block_size(), large.get_queue_depth()) == (8 * MIB + 1, 10**6)
    engine = large._engine
    assert (engine.block_size, engine.queue_depth, engine.threads) == (8 * MIB + 4096, 4096, 8)


def test_random_operations_take_effect_in_order(handle, tmp_path):
    """Against a model, with files that have two names, and memory that operations share."""
    rng = random.Random(0)
    size = 40 * KIB
    memory, files = bytearray(noise(64 * size)), [bytearray(noise(size, n)) for n in range(4)]
    pool = locked(memory)
    for index, data in enumerate(files):
        (tmp_path / f"{index}").write_bytes(data)
        os.link(tmp_path / f"{index}", tmp_path / f"{index}-link")
    for writes in (0.5, 0.1, 0.02):
        for _ in range(400):
            index, length = rng.randrange(4), rng.randrange(1, 9000)
            at, offset = rng.randrange(len(memory) - length), rng.randrange(size - length)
            call = pool[at : at + length], tmp_path / f"{index}{rng.choice(['', '-link'])}", offset
            if rng.random() < writes:
                assert handle.async_pwrite(*call) == 0
                files[index][offset : offset + length] = memory[at : at + length]
            else:
                assert handle.async_pread(*call) == 0
                memory[at : at + length] = files[index][offset : offset + length]
        assert handle.wait() == 400
        assert bytes_of(pool) == memory
        assert [(tmp_path / f"{index}").read_bytes() for index in range(4)] == files


def test_ranges_against_a_set():
    rng = random.Random(0)
    for _ in range(300):
        ranges, model = _ranges.Ranges(), set()
        for _ in range(12):
            begin = rng.randrange(40)
            end = begin + rng.randrange(6)
            assert ranges.overlaps(begin, end) == bool(model.intersection(range(begin, end)))
            ranges.add(begin, end)
            model.update(range(begin, end))


@pytest.mark.parametrize("earlier_reads", [0, 70])
def test_a_path_means_the_file_that_is_there_at_the_call(handle, path, tmp_path, earlier_reads):
    path.write_bytes(b"old")
    for _ in range(earlier_reads):
        handle.async_pread(tensor_of(b"..."), path)
    old, new = tensor_of(b"..."), tensor_of(b"...")
    handle.async_pread(old, path)
    (tmp_path / "other").write_bytes(b"new")
    os.replace(tmp_path / "other", path)
    handle.async_pread(new, path)
    path.unlink()
    handle.async_pwrite(tensor_of(b"made"), path)
    assert handle.wait() == earlier_reads + 3
    assert (bytes_of(old), bytes_of(new), path.read_bytes()) == (b"old", b"new", b"made")


def test_thousands_of_files_need_few_descriptors(handle, tmp_path):
    data = noise(1200 * 512)
    into = locked(bytes(len(data)))
    for verb, memory in [(handle.async_pwrite, locked(data)), (handle.async_pread, into)]:
        for index, piece in enumerate(memory.split(512)):
            verb(piece, tmp_path / str(index))
        assert 0 < open_files(tmp_path) <= 96
    assert handle.wait() == 2400
    assert (bytes_of(into), open_files(tmp_path)) == (data, 0)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 4, limits[1]))
    try:
        for index, piece in enumerate(into.zero_().split(512)):
            handle.async_pread(piece, tmp_path / str(index))
        assert handle.wait() == 1200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert bytes_of(into) == data


def test_a_write_only_descriptor(handle, path):
    data = noise(10_000)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    assert handle.async_pwrite(locked(data[:4500]), fd) == 0
    assert handle.async_pwrite(locked(data[4500:]), fd=fd, file_offset=4500) == 0
    assert (handle.wait(), os.fstat(fd).st_size, os.lseek(fd, 0, os.SEEK_CUR)) == (2, 10_000, 0)
    os.close(fd)
    with pytest.raises(OSError, match=r"is not open$"):
        handle.async_pwrite(tensor_of(b"x"), fd)
    with open(path) as file, pytest.raises(OSError, match=f"not open for writing.*{path.name}"):
        handle.async_pwrite(tensor_of(b"x"), file.fileno())
    assert path.read_bytes() == data


def test_a_file_system_without_direct_io(handle):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        into = tensor_of(bytes(5000))
        handle.async_pwrite(tensor_of(noise(5000)), f"{folder}/file")
        assert handle.sync_pread(into, f"{folder}/file") == 2
    assert bytes_of(into) == noise(5000)


@pytest.mark.parametrize("earlier_reads", [0, 70])
def test_a_short_file_raises_and_the_rest_is_done(handle, path, earlier_reads):
    path.write_bytes(b"12345")
    for _ in range(earlier_reads):
        handle.async_pread(tensor_of(b"."), path)
    sound = tensor_of(b".....")
    for into in (tensor_of(bytes(6)), sound, tensor_of(bytes(7))):
        handle.async_pread(into, path)
    with pytest.raises(EOFError, match=f"{path}.* 5 bytes.* 6") as caught:
        handle.wait()
    assert caught.value.__notes__ == ["1 more of this handle's operations failed"]
    assert (bytes_of(sound), handle.wait(), handle.sync_pread(sound, path)) == (b"12345", 0, 1)


def test_bad_calls_raise_and_count_for_nothing(handle, path, tmp_path):
    one = tensor_of(b"x")
    os.mkfifo(tmp_path / "fifo")
    for error, text, call in [
        (FileNotFoundError, "data.bin", lambda: handle.async_pread(one, path)),
        (FileNotFoundError, "no/file", lambda: handle.async_pwrite(one, tmp_path / "no/file")),
        (IsADirectoryError, tmp_path.name, lambda: handle.sync_pwrite(one, tmp_path)),
        (OSError, "FIFO", lambda: handle.sync_pread(one, tmp_path / "fifo")),
        (ValueError, "file_offset", lambda: handle.sync_pwrite(one, path, -1)),
        (TypeError, "tensor, not bytes", lambda: handle.async_pwrite(b"x", path)),
        (TypeError, "'async'", lambda: handle.pwrite(one, path, False)),
        (TypeError, "'offset'", lambda: handle.pwrite(one, path, False, True, offset=1)),
        (TypeError, "filename or an fd", lambda: handle.async_pwrite(one)),
        (ValueError, "block_size", lambda: aio_handle(0)),
        (ValueError, "num_elem", lambda: handle.new_cpu_locked_tensor(-1, one)),
        ((MemoryError, OSError), "allocate", lambda: handle.new_cpu_locked_tensor(1 << 60, one)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert (open_files(tmp_path), handle.wait(), path.exists()) == (0, 0, False)


def test_dropping_a_handle_finishes_its_work_and_reports_failure(path, monkeypatch):
    data, reports = noise(8 * MIB), []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    into = tensor_of(bytes(len(data)))
    handle = aio_handle()
    handle.async_pwrite(tensor_of(data), path)
    for index, piece in enumerate(into.split(100 * KIB)):
        handle.async_pread(piece, path, index * 100 * KIB)
    handle.async_pread(tensor_of(b"x"), path, len(data))
    workers = handle._engine.threads
    threads = count_threads()
    del handle
    assert (bytes_of(into) == data, reports) == (True, [EOFError])
    eventually(lambda: count_threads() <= threads - workers)


def test_threads_and_a_forked_child_share_a_handle(handle, tmp_path):
    counts = []

    def work(name):
        into = tensor_of(bytes(5000))
        for seed in range(20):
            handle.async_pwrite(tensor_of(noise(5000, seed)), tmp_path / name)
            count = handle.sync_pread(into, tmp_path / name)
            assert bytes_of(into) == noise(5000, seed)
            counts.append(count)

    threads = [threading.Thread(target=work, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(counts) == 120

    holder = threading.Thread(target=handle._queue.lock.acquire)
    holder.start()
    holder.join()
    fork(lambda: work("child"))()


def test_pinned_memory_is_process_wide(handle):
    pins = _pin_memory.pin_handle()
    tensor = pins.new_cpu_locked_tensor(5000, torch.empty(0, dtype=torch.bfloat16))
    assert (tensor.dtype, tensor.shape, tensor._base) == (torch.bfloat16, (5000,), None)
    alias = torch.from_numpy(tensor.view(torch.uint8).numpy()[10:])
    assert all(map(handle.is_pinned, [tensor, tensor[7::2], alias]))
    assert not handle.is_pinned(tensor.clone())
    assert not handle.free_cpu_locked_tensor(tensor[1:])
    assert [handle.free_cpu_locked_tensor(tensor) for _ in range(2)] == [True, False]
    assert not handle.is_pinned(tensor)
    assert tensor.fill_(1).float().sum() == 5000


def test_reading_into_a_pool_leaves_autograd_on_its_other_views_alone(handle, path):
    path.write_bytes(bytes(16))
    pool, weight = handle.new_cpu_locked_tensor(8, torch.empty(0)).fill_(2), torch.ones(4)
    loss = (weight.requires_grad_() * pool[:4]).sum()
    handle.sync_pread(pool[4:], path)
    loss.backward()
    assert weight.grad.tolist() == [2] * 4


def test_devices_that_the_engine_cannot_reach_go_through_torch(handle, path):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    source, into = torch.arange(12.0).view(3, 4).t(), torch.zeros(4, 3)
    handle.async_pwrite(source.as_subclass(Elsewhere), path)
    handle.async_pread(into.as_subclass(Elsewhere), path)
    assert not into.any()
    assert handle.wait() == 2
    assert torch.equal(into, source)


def test_byte_casts_and_memcpy():
    cast, values = _utils.cast_to_byte_tensor, torch.arange(6.0).view(2, 3)
    assert cast(values).data_ptr() == values.data_ptr()
    inputs = [values, values.t(), values[:1, 1], torch.tensor(-1, dtype=torch.int8), values[:0]]
    assert [bytes_of(each) for each in cast(inputs)] == [bytes_of(each) for each in inputs]
    assert {(each.dtype, each.dim()) for each in cast(inputs)} == {(torch.uint8, 1)}
    dest = torch.zeros(3, 2).t()
    assert _async_io.deepspeed_memcpy(dest, torch.arange(7.0)) == 0
    assert torch.equal(dest, values)
    with pytest.raises(ValueError, match=r"24 bytes.* 20"):
        _async_io.deepspeed_memcpy(dest, torch.arange(5.0))


@in_new_process
def test_on_a_faulty_device(device, path):
    """Many checks in one process, which is slow to start."""
    handle, data = aio_handle(), noise(MIB)

    ordinary, pinned = tensor_of(data), locked(bytes(MIB))
    with device.stall():
        handle.async_pwrite(ordinary, path)
        ordinary.zero_()
        handle.async_pwrite(pinned, path, MIB)
        pinned.fill_(1)  # Shows that it is read in place.
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            handle.wait()
        signal.signal(signal.SIGALRM, previous)
    assert handle.wait() == 2
    assert path.read_bytes() == data + b"\1" * MIB

    fd = os.open(path, os.O_WRONLY)
    calls = [
        lambda: handle.sync_pwrite(pinned, path),
        lambda: handle.sync_pread(ordinary, path),
        lambda: handle.write(ordinary, path, False),
        lambda: handle.async_pwrite(ordinary, fd) or handle.wait(),
        lambda: _async_io.aio_read(pinned, path, 4096, 1, True, True, False),
    ]
    for code in (errno.EIO, errno.ENOSPC):
        device.errno = code
        for call in calls:
            with pytest.raises(OSError) as caught:
                call()
            assert (caught.value.errno, caught.value.filename) == (code, str(path))
    device.errno, device.loses_writes = 0, True
    with pytest.raises(OSError, match=path.name):
        handle.pwrite(tensor_of(noise(MIB, 1)), path, True, False)
    device.loses_writes = False
    assert handle.wait() == 0

    # Ordinary sources are not all copied at once, however many or large they are.
    large = torch.ones(160 * MIB, dtype=torch.uint8)
    handle.sync_pwrite(large, path)
    before = memory_status("VmHWM")
    for source in [*large.split(8 * MIB), large]:
        handle.async_pwrite(source, path)
    large.zero_()
    assert handle.wait() == 21
    assert memory_status("VmHWM") - before < 100 * MIB
    assert handle.sync_pread(large, path) == large.min() == 1

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(OSError, match="limited") as caught:
        handle.sync_pwrite(large[: 4 * MIB], path.with_name("limited"))
    assert caught.value.errno == errno.EFBIG


def test_a_long_run_of_small_reads_keeps_its_order_with_writes_and_renames(handle, tmp_path):
    paths = [tmp_path / str(number) for number in range(200)]
    for number, each in enumerate(paths):
        each.write_bytes(bytes([number]) * 100)
    found = torch.zeros(203, 100, dtype=torch.uint8)
    for into, each in zip(found, paths, strict=False):
        handle.async_pread(into, each)
    paths[0].replace(paths[198])
    handle.async_pread(found[200], paths[198])
    (tmp_path / "alias").hardlink_to(paths[199])
    handle.async_pwrite(torch.full([100], 255, dtype=torch.uint8), tmp_path / "alias")
    handle.async_pread(found[201], paths[199])
    (tmp_path / "another").hardlink_to(paths[199])
    handle.async_pread(found[202], tmp_path / "another")
    assert handle.wait() == 204
    assert found.tolist() == [[value] * 100 for value in [*range(200), 0, 255, 255]]
