"""Each knob has an effect that the statistics show."""

import errno
import os
import re
import time
from pathlib import Path

import pytest
from support import (
    KIB,
    MIB,
    count_threads,
    deny_io_uring,
    eventually,
    in_new_process,
    noise,
    run_python,
)

import tensorferry as ferry

SIZE = 16 * MIB


@pytest.fixture
def stats_of_read(backend, path):
    """Reads a file that is not in the page cache, on a new engine with the given knobs."""
    data = noise(SIZE)
    ferry.write(path, data, engine=ferry.Engine(direct=True), durable=False)

    def read(misalignment=0, **knobs):
        with ferry.Engine(backend=backend, **knobs) as engine:
            into = ferry.empty(SIZE + misalignment)[misalignment:]
            assert bytes(ferry.read(path, into, engine=engine)) == data
            return engine.stats()

    return read


def paths_taken(stats):
    return stats["zero_copy_bytes"], stats["staged_bytes"], stats["cached_bytes"]


def test_direct_and_alignment_choose_the_path(stats_of_read):
    assert paths_taken(stats_of_read()) == (SIZE, 0, 0)
    assert paths_taken(stats_of_read(misalignment=1)) == (0, SIZE, 0)
    assert paths_taken(stats_of_read(direct=False)) == (0, 0, SIZE)
    assert paths_taken(stats_of_read(direct=True)) == (SIZE, 0, 0)


def test_default_reads_what_the_page_cache_holds(stats_of_read, path):
    assert len(path.read_bytes()) == SIZE
    assert paths_taken(stats_of_read()) == (0, 0, SIZE)


@pytest.mark.parametrize("block_size", [64 * KIB, MIB])
def test_block_size(stats_of_read, block_size):
    assert stats_of_read(block_size=block_size)["device_requests"] == SIZE // block_size


@pytest.mark.parametrize("depth", [1, 7])
def test_queue_depth(stats_of_read, depth):
    stats = stats_of_read(block_size="64K", queue_depth=depth, threads=1)
    assert stats["peak_queue_depth"] == depth


@pytest.mark.parametrize("threads", [1, 3])
def test_threads(stats_of_read, threads):
    stats = stats_of_read(block_size="4K", queue_depth=2, threads=threads)
    assert stats["threads_used"] == threads


def test_single_submit(stats_of_read):
    single = stats_of_read(block_size="64K", single_submit=True)
    batched = stats_of_read(block_size="64K")
    assert single["submit_calls"] == single["device_requests"] == batched["device_requests"]
    assert batched["submit_calls"] < batched["device_requests"]


def test_overlap_events(stats_of_read):
    # Staged, since a fast drive may finish a whole batch of other blocks before any is looked at.
    knobs = {"misalignment": 1, "block_size": "256K", "threads": 1, "queue_depth": 8}
    assert stats_of_read(**knobs, overlap_events=False)["overlapped_blocks"] == 0
    assert stats_of_read(**knobs, overlap_events=True)["overlapped_blocks"] > 0


def test_64_mib_pass_through_4_mib_of_staging(backend, path):
    source = memoryview(noise(64 * MIB + 1))[1:]
    with ferry.Engine(backend=backend, staging_bytes="4M", direct=True) as engine:
        ferry.write(path, source, engine=engine, durable=False)
        into = ferry.read(path, ferry.empty(64 * MIB + 1)[1:], engine=engine)
        stats = engine.stats()
    assert bytes(into) == bytes(source)
    assert stats["read_bytes"] == stats["written_bytes"] == 64 * MIB
    assert stats["staged_bytes"] == 128 * MIB
    assert 0 < stats["peak_staging_bytes"] <= 4 * MIB


def test_small_neighbours_share_device_requests(backend, path):
    ferry.write(path, noise(2000 * 1000))
    with ferry.Engine(backend=backend, direct=True) as engine:
        with ferry.File(path, engine=engine) as file:
            file.read_many([(bytearray(1000), 1000 * i) for i in range(2000)]).wait()
        assert engine.stats()["device_requests"] <= 100


def test_knobs_are_read_only_attributes(backend):
    knobs = {
        "backend": backend,
        "block_size": 256 * KIB,
        "queue_depth": 5,
        "threads": 3,
        "staging_bytes": 6 * MIB,
        "direct": False,
        "single_submit": True,
        "overlap_events": False,
    }
    with ferry.Engine(**knobs | {"block_size": "0.25MiB"}) as engine:
        assert set(engine.stats().values()) == {0}
    assert {name: getattr(engine, name) for name in knobs} == knobs
    assert engine.fallback_reason == ""
    with pytest.raises(AttributeError):
        engine.threads = 1


def test_defaults_are_resolved():
    with ferry.Engine(block_size=None) as engine:
        assert min(engine.block_size, engine.queue_depth, engine.threads, engine.staging_bytes) > 0
        assert (engine.direct, engine.single_submit, engine.overlap_events) == (None, False, True)


@in_new_process
def test_closed_engine_serves_its_open_files_and_then_stops(backend, path):
    threads_before = count_threads()
    with ferry.Engine(backend=backend) as engine:
        file = ferry.File(path, "w", engine=engine)
    assert file.write(b"late").wait() == 4
    for use in [engine.stats, engine.__enter__, lambda: ferry.File(path, engine=engine)]:
        with pytest.raises(ValueError, match="closed"):
            use()
    file.close()
    eventually(lambda: count_threads() == threads_before)


def test_environment_sets_the_default_engine(path):
    child = run_python(
        """
        import sys, tensorferry
        tensorferry.write(sys.argv[1], tensorferry.empty(1 << 20))
        e = tensorferry._native.default_engine()
        print(e.backend, e.block_size, e.queue_depth, e.threads, e.staging_bytes, e.direct,
              e.single_submit, e.overlap_events, e.stats()["cached_bytes"])
        """,
        path,
        TENSORFERRY_BACKEND="threads",
        TENSORFERRY_BLOCK_SIZE="64K",
        TENSORFERRY_QUEUE_DEPTH="3",
        TENSORFERRY_THREADS="5",
        TENSORFERRY_STAGING_BYTES="5M",
        TENSORFERRY_DIRECT="off",
        TENSORFERRY_SINGLE_SUBMIT="yes",
        TENSORFERRY_OVERLAP_EVENTS="0",
    )
    assert child.stdout == "threads 65536 3 5 5242880 False True False 1048576\n", child.stderr


def test_bad_variable_is_named_on_first_use(path):
    code = "import sys, tensorferry; print('imported'); tensorferry.write(sys.argv[1], b'x')"
    child = run_python(code, path, TENSORFERRY_THREADS="many")
    assert child.stdout == "imported\n"
    assert child.stderr.splitlines()[-1].startswith("ValueError")
    assert "TENSORFERRY_THREADS" in child.stderr


@pytest.mark.parametrize("backend", ["uring"], indirect=True)
@pytest.mark.parametrize("denial", [errno.EPERM, errno.ENOSYS])
@in_new_process
def test_denied_io_uring_falls_back_and_says_why(backend, path, denial):
    deny_io_uring(denial)
    with pytest.raises(OSError) as caught:
        ferry.Engine(backend=backend)
    assert caught.value.errno == denial

    data = noise(MIB + 1)
    with ferry.Engine() as engine:
        assert engine.backend == "aio"
        assert os.strerror(denial) in engine.fallback_reason
        ferry.write(path, data, engine=engine)
        assert ferry.read(path, bytearray(len(data)), engine=engine) == data


@in_new_process
def test_an_idle_engine_never_wakes(backend, path):
    def sleeps():
        tasks = (task for task in Path("/proc/self/task").iterdir())
        ours = [task for task in tasks if (task / "comm").read_text().startswith("ferry-")]
        assert ours
        return [re.findall(r"State.*|ctxt.*", (task / "status").read_text()) for task in ours]

    def stays_asleep():
        before = sleeps()
        time.sleep(0.3)
        return before == sleeps() and all("sleeping" in state for state, *_ in before)

    with ferry.Engine(backend=backend) as engine:
        ferry.write(path, noise(MIB), engine=engine)
        ferry.read(path, bytearray(100), engine=engine)
        eventually(stays_asleep)
