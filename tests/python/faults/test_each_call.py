"""Each system call of a save, a load or a step fails in turn, and so does each allocation."""

import errno
import gc
import itertools
import logging
import os
import warnings

import pytest
from fork_server import in_forked_process
from saves import KINDS, assert_tidy, flat, load_shards, patch_and_swap, save_shards, shard_names
from support import count_descriptors, count_threads, eventually, require

import tensorferry as ferry


def fail_each(calls, work):
    """Gives what the work raised, or None, for each of its calls."""
    for number in itertools.count(1):
        calls.until_failure, error = number, None
        try:
            work()
        except OSError as caught:
            error = caught.with_traceback(None)
        finally:
            was_reached, calls.until_failure = calls.until_failure == 0, 0
        if not was_reached:
            assert error is None
            return
        assert error is None or (error.errno, bool(error.filename)) == (errno.EIO, True), error
        yield error


@pytest.mark.parametrize("name", KINDS)
@in_forked_process
def test_saving_and_loading(calls, tmp_path, name):
    logging.getLogger("tensorferry").disabled = True
    (save, load), path = KINDS[name], str(tmp_path / name)
    edition = failures = 0
    save(path, edition)
    load(path)
    gc.collect()
    gc.freeze()
    descriptors, threads = count_descriptors(), count_threads()

    def save_next():
        save(path, edition + 1)

    for error in fail_each(calls, save_next):
        is_new = error is None or "sync its directory" in str(error)
        found = load(path)
        # DCP has more to do on either side of the step that publishes.
        assert found == edition + is_new or (name == "dcp" and error and found - edition in (0, 1))
        edition, failures = found, failures + bool(error)
        assert_tidy(tmp_path)
    assert failures >= 8

    def check_load():
        assert load(path) == edition + 1

    assert sum(map(bool, fail_each(calls, check_load))) >= 3
    gc.collect()
    assert count_descriptors() == descriptors
    eventually(lambda: count_threads() <= threads)


@pytest.mark.parametrize(("old", "new"), [(2, 2), (1, 2), (2, 1)])
@in_forked_process
def test_saving_shards(calls, tmp_path, old, new):
    save_shards(tmp_path, 1, old)
    load_shards(tmp_path)
    descriptors, kept_old = count_descriptors(), 0
    for error in fail_each(calls, lambda: save_shards(tmp_path, 2, new)):
        found = load_shards(tmp_path)
        assert found == 2 or (error and found == 1)
        assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]
        kept_old += found == 1
        save_shards(tmp_path, 1, old)
        assert sorted(os.listdir(tmp_path)) == shard_names(old)
    assert kept_old >= 10
    assert count_descriptors() == descriptors


@in_forked_process
def test_shared_files_and_the_store(calls, tmp_path):
    patch_and_swap(tmp_path, 0)
    descriptors = count_descriptors()
    assert sum(map(bool, fail_each(calls, lambda: patch_and_swap(tmp_path, 1)))) >= 20
    assert count_descriptors() == descriptors


@in_forked_process
def test_each_allocation_of_the_interpreter(tmp_path):
    allocator = require("_testcapi")
    warnings.filterwarnings("ignore", ".*never closed")  # If entering its block fails.
    data, folder, path = flat(1).tobytes(), str(tmp_path), str(tmp_path / "file")
    found = bytearray(len(data))

    def work():
        with ferry.Engine(threads=1) as engine:
            ferry.write(path, data, durable=False, engine=engine)
        with ferry.Writer(path, durable=False) as out:
            out.write(data)
        with ferry.File(path, "r+") as file:
            file.write_many([(memoryview(data)[2:], 2)])
            file.read_many([(memoryview(found)[::2], 0)]).wait()
        with ferry.Store(folder) as store:
            store.put(("key", 1), ferry.read(path, ferry.empty(len(data))))
            store.get(("key", 1), found).wait()

    work()
    descriptors = count_descriptors()
    number = successes_in_a_row = 0
    while successes_in_a_row < 50:
        allocator.set_nomemory(number, number + 1)
        try:
            work()
        except MemoryError:
            successes_in_a_row = -1
        finally:
            allocator.remove_mem_hooks()
        number, successes_in_a_row = number + 1, successes_in_a_row + 1
        assert successes_in_a_row == 0 or found == data
        assert ferry.read(path, bytearray(len(data))) == data
    assert number > 100
    gc.collect()
    assert count_descriptors() == descriptors
