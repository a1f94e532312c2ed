"""async_save, and saves on a device that stalls or fills up."""

import errno
import logging
import mmap
import os
import random
import signal
import threading
import time
import warnings
from concurrent.futures import Future

import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from support import MIB, eventually, fork, in_new_process, run_python
from zip_support import assert_equal, peak_growth, randn, sample_state

import tensorferry as ferry
import tensorferry.dcp
from tensorferry._native import copy_many
from tensorferry.torch import _async_save, async_save, load, load_file, save


def test_a_snapshot_is_what_save_would_write(tmp_path):
    flat = randn(5 * MIB)
    state = {**sample_state(), "flat": flat, "view": flat[5::2], "empty": torch.empty(0)}
    future = async_save(state, tmp_path / "async.pt")
    assert isinstance(future, Future)
    assert not future.cancel()
    assert future.result() is None
    save(state, tmp_path / "sync.pt")
    assert (tmp_path / "async.pt").read_bytes() == (tmp_path / "sync.pt").read_bytes()


def test_safetensors_by_the_paths_suffix(tmp_path):
    base, path = randn(300, 500), tmp_path / "model.safetensors"
    state = {"a": base.T, "b": base, "c": torch.complex(base, base).conj(), "d": torch.tensor(1)}
    async_save(state | {"e": torch.empty(0, 2)}, path, metadata={"step": "3"}).result()
    loaded = load_file(path)
    assert_equal({name: loaded[name] for name in state}, state)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["step"] == "3"


def test_bad_input_is_refused_at_once_and_takes_up_no_room(tmp_path):
    for _ in range(3):
        with pytest.raises(TypeError, match="'step'"):
            async_save({"step": 3}, tmp_path / "a.safetensors")
        with pytest.raises(TypeError, match="meta"):
            async_save({"a": torch.empty(1, device="meta")}, tmp_path / "a.safetensors")
        with pytest.raises(ValueError, match="metadata"):
            async_save({}, tmp_path / "a.pt", metadata={})
        with pytest.raises(TypeError, match="pickle"):
            async_save(threading.Lock(), tmp_path / "a.pt")
    assert not os.listdir(tmp_path)


def test_copy_many_takes_only_equal_plain_memory():
    into = bytearray(4)
    for pairs in ([(into, b"abcd"), (into, b"abc")], [(into, torch.ones(8).byte()[::2])]):
        with pytest.raises(ValueError):
            copy_many(pairs)
    with pytest.raises(TypeError):
        copy_many([(b"abcd", into)])
    into.append(0)  # Nothing holds it any longer.
    assert into == bytes(5)


def test_later_snapshots_reuse_the_memory(path):
    state = [torch.ones(32 * MIB)]
    async_save(state, path).result()
    assert peak_growth(lambda: async_save(state, path).result()) < 32 * MIB


def test_a_callback_may_save_and_load(path):
    seen = []

    def again(_):
        async_save(2, path)
        seen.append(load(path))

    async_save(1, path).add_done_callback(again)
    eventually(lambda: seen == [2])


def test_a_failure_is_logged_at_once_and_raised_by_the_future(tmp_path, caplog):
    future = async_save({}, tmp_path / "absent" / "lost.pt")
    eventually(future.done)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("tensorferry", "ERROR")
    assert "lost.pt" in record.getMessage()
    with pytest.raises(FileNotFoundError) as caught:
        future.result()
    assert record.exc_info[1] is caught.value


@pytest.mark.parametrize("name", ["model", "model/a.safetensors.index.json", "link"])
def test_a_load_waits_for_the_saves_that_it_would_read(tmp_path, monkeypatch, name):
    shard, write = tmp_path / "model" / "shard.safetensors", _async_save.save_file
    shard.parent.mkdir()
    write({"a": torch.tensor(0)}, shard)
    index = shard.with_name("a.safetensors.index.json")
    index.write_text('{"weight_map": {"a": "shard.safetensors"}}')
    (tmp_path / "link").symlink_to(shard)
    monkeypatch.setattr(_async_save, "save_file", lambda *a, **_: (time.sleep(0.1), write(*a)))
    async_save({"a": torch.tensor(1)}, shard)
    assert load_file(tmp_path / name) == {"a": 1}


def test_the_interpreter_waits_and_reports_at_exit(tmp_path):
    code = """
        import atexit, multiprocessing, os, sys, torch
        from tensorferry.torch import async_save
        os.chdir(sys.argv[1])
        child = multiprocessing.get_context("fork").Process(
            target=async_save, args=({}, "absent/forked.pt")
        )
        child.start()
        child.join()
        atexit.register(async_save, 2, os.path.abspath("absent/late.pt"))
        kept = async_save({}, "absent/lost.pt")
        atexit.register(async_save, 2, os.path.abspath("handler.pt"))
        async_save(torch.ones(1 << 24), "last.pt")
        os.chdir("/")
        """
    child = run_python(code, tmp_path)
    for name in ("lost", "forked", "late"):
        assert child.stderr.count(f"{name}.pt failed") == 1
    assert child.stderr.count("FileNotFoundError") == 3
    assert load(tmp_path / "last.pt").sum() == 1 << 24
    assert load(tmp_path / "handler.pt") == 2


def check_a_stalled_save_keeps_its_values(path, device):
    tensor = torch.ones(MIB)
    with device.stall():
        future = async_save({"a": tensor}, path)
        device.wait_until_busy()
        tensor.fill_(2)
        assert not future.done()

        def in_child():
            with pytest.raises(RuntimeError, match="parent"):
                future.result()

        fork(in_child)()
    future.result()
    assert_equal(load(path), {"a": torch.ones(MIB)})


def check_order_and_bound(path, device):
    alias = path.parent / "link" / path.name
    alias.parent.symlink_to(path.parent)
    with device.stall():
        async_save(torch.ones(16 * MIB), path)
        async_save(2, alias)
        third = threading.Thread(target=async_save, args=(3, path.with_name("third")))
        third.start()
        third.join(0.2)
        assert third.is_alive()
    third.join()
    assert (load(path), load(path.with_name("third"))) == (2, 3)

    device.delay_us = 2000
    async_save(torch.ones(16 * MIB), path)
    save(4, path)
    device.delay_us = 0
    assert load(path) == 4
    alias.parent.unlink()
    path.with_name("third").unlink()


def check_a_full_disk(path, device):
    def save_dcp(state, path):
        try:
            dcp.save(state, storage_writer=tensorferry.dcp.Writer(path))
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None

    folder = path.with_name("folder")
    for saver, target in [
        (save, path),
        (lambda *a: async_save(*a).result(), path),
        (save_dcp, folder),
    ]:
        saver({"a": torch.ones(MIB)}, target)
        before = {each: each.read_bytes() for each in path.parent.rglob("*") if each.is_file()}
        for fault, offset in [("errno", 0), ("errno", 2 * MIB), ("fsync_errno", 0)]:
            device.bad_offset = offset
            setattr(device, fault, errno.ENOSPC)
            with pytest.raises(OSError) as caught:
                saver({"a": torch.zeros(MIB)}, target)
            setattr(device, fault, 0)
            assert caught.value.errno == errno.ENOSPC
            assert caught.value.filename.startswith(str(target))
            after = {each: each.read_bytes() for each in path.parent.rglob("*") if each.is_file()}
            assert after == before


def check_sigkill(path):
    states = [{str(n): torch.full((MIB // 4,), step) for n in range(4)} for step in (0.0, 1.0)]
    started = time.monotonic()
    save(states[0], path)
    duration, chance = min(time.monotonic() - started, 0.05), random.Random(0)
    for _ in range(15):
        if not (child := os.fork()):
            try:
                while True:
                    save(states[1], path)
                    save(states[0], path)
            finally:
                os._exit(1)
        time.sleep(chance.uniform(0, 0.03 + 4 * duration))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert len({tensor[-1].item() for tensor in load(path).values()}) == 1
        assert len(os.listdir(path.parent)) <= 2


@in_new_process
def test_on_a_faulty_device(path, device):
    """One process for all, because importing torch takes longer than they do."""
    warnings.filterwarnings("ignore", "torch.distributed is")
    logging.getLogger("tensorferry").addHandler(logging.NullHandler())
    check_sigkill(path)
    check_a_stalled_save_keeps_its_values(path, device)
    check_order_and_bound(path, device)
    check_a_full_disk(path, device)
    ferry.verify(path.with_name("folder"))


def test_a_python_that_lacks_the_names_of_madvises_options(path, monkeypatch):
    for name in dir(mmap):
        if name.startswith("MADV_"):
            monkeypatch.delattr(mmap, name)
    monkeypatch.setattr(_async_save, "_idle", [])
    async_save(torch.ones(3), path).result()
    assert load(path).tolist() == [1, 1, 1]
