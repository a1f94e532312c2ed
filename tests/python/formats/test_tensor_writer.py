"""Saving tensors one at a time."""

import errno
import os
import threading

import pytest
import safetensors
import safetensors.torch
import torch
from disk_support import on_disk, use_tiny_pieces
from safetensors_support import assert_same, engine_count, flip_bit, random_tensor
from saves import add_each
from support import MIB, count_descriptors, fork, in_new_process, memory_status

import tensorferry as ferry
from tensorferry._disk.store import Swap
from tensorferry.torch import TensorWriter, load_file, save_file


def assert_sound(path, tensors):
    loaded = load_file(path)
    assert list(loaded) == list(tensors)
    assert_same(loaded, tensors)
    assert_same(safetensors.torch.load_file(path), tensors)
    assert ferry.verify(path).checksummed == len(tensors)


@pytest.mark.parametrize("count", [0, 1, 6])
def test_a_small_file_is_the_one_that_save_file_writes(path, tmp_path, count):
    pairs = [
        ("odd", random_tensor(torch.uint8, 3)),
        ("strided", torch.randn(700, 900).t()),
        ("empty", torch.zeros(0, 2)),
        ("", torch.tensor(7)),
        ("conjugate", torch.randn(70, dtype=torch.complex64).conj()),
        ("parameter", torch.nn.Parameter(torch.ones(5, dtype=torch.bfloat16))),
    ]
    tensors = dict(pairs[:count])
    add_each(tensors, path, metadata={"k": "v"})
    save_file(tensors, tmp_path / "whole", {"k": "v"})
    assert path.read_bytes() == (tmp_path / "whole").read_bytes()
    assert_sound(path, tensors)


@pytest.mark.parametrize(
    ("first", "metadata", "copies"),
    [(8, None, 1), (3, None, 2), (8, {"long": "x" * MIB}, 2)],
    ids=["aligned", "misaligned", "long header"],
)
def test_a_large_file_is_written_once_if_that_makes_a_good_one(path, first, metadata, copies):
    tensors = {
        "z": random_tensor(torch.uint8, first),
        "y": random_tensor(torch.float32, 16 * MIB + 2),
        "x": torch.zeros(0),
        "w": torch.tensor(7),
    }
    before = engine_count("written_bytes")
    add_each(tensors, path, metadata=metadata)
    assert (engine_count("written_bytes") - before) // (64 * MIB) == copies
    assert_sound(path, tensors)
    assert all(t.data_ptr() % t.itemsize == 0 for t in safetensors.torch.load_file(path).values())
    flip_bit(path, -MIB)
    with pytest.raises(ferry.ChecksumError, match="'y' is damaged"):
        load_file(path)


def test_a_tensor_may_change_once_it_is_added(path):
    reused = torch.empty(100_000)
    with TensorWriter(path) as out:
        for step in range(3):
            out.add(str(step), reused.fill_(step))
    assert_sound(path, {str(step): torch.full_like(reused, step) for step in range(3)})


@pytest.mark.parametrize("save", [save_file, add_each])
def test_tensors_on_disk_may_lie_between_others(path, tmp_path, monkeypatch, save):
    use_tiny_pieces(monkeypatch)
    swap = Swap(tmp_path, "4M")
    sizes = [3, 500, 0, 7, 0, 900, 2, 1, 300, 0]
    tensors = {str(n): random_tensor(torch.int32, size, seed=n) for n, size in enumerate(sizes)}
    for chosen in ("1259", "0348", "0123456789"):
        save({n: on_disk(t, swap) if n in chosen else t for n, t in tensors.items()}, path)
        assert_sound(path, tensors)


@pytest.mark.parametrize("atomic", [None, False])
@pytest.mark.parametrize("shards", [None, 4])
def test_a_repeated_name_leaves_the_old_files(tmp_path, shards, atomic):
    path, old = tmp_path / "saved", {"a": torch.ones(1), "b": torch.ones(2)}
    save_file(old, path, max_shard_size=shards)
    files, descriptors = sorted(tmp_path.rglob("*")), count_descriptors()
    with (
        pytest.raises(ValueError, match="same name, 'a'"),
        TensorWriter(path, None, shards, atomic=atomic) as out,
    ):
        for name in "abca":
            out.add(name, torch.zeros(1))
    assert (sorted(tmp_path.rglob("*")), count_descriptors()) == (files, descriptors)
    assert_same(load_file(path), old)


def test_the_writer_goes_on_after_a_refusal(path):
    (freed := torch.ones(3)).untyped_storage().resize_(0)
    good = torch.ones(2)
    with TensorWriter(path) as out:
        out.add("a", good)
        for name, value, error in [
            ("a", torch.zeros(2), ValueError),
            ("__metadata__", good, ValueError),
            ("\ud800", good, ValueError),
            (5, good, TypeError),
            ("b", [1.0], TypeError),
            ("b", good.to("meta"), TypeError),
            ("b", good.to(torch.complex128), TypeError),
            ("b", freed, ValueError),
        ]:
            with pytest.raises(error):
                out.add(name, value)
        out.add("b", good)
    assert_sound(path, {"a": good, "b": good})


@in_new_process
def test_a_full_disk_leaves_the_old_files_even_if_the_error_is_caught(tmp_path, device):
    for shards in (None, 3 * MIB):
        path, old = tmp_path / str(shards), {"old": torch.ones(MIB), "older": torch.ones(1)}
        save_file(old, path, max_shard_size=shards)
        files = sorted(tmp_path.rglob("*"))
        with pytest.raises(ValueError, match="has failed"), TensorWriter(path, None, shards) as out:
            out.add("a", torch.zeros(MIB // 4))
            out.add("b", torch.zeros(MIB // 4))
            device.bad_offset, device.errno = 3 * MIB + 8192, errno.ENOSPC
            with pytest.raises(OSError) as caught:
                out.add("c", torch.zeros(2 * MIB))
            device.errno = 0
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
        assert sorted(tmp_path.rglob("*")) == files
        assert_same(load_file(path), old)


@pytest.mark.parametrize("shards", [None, 4])
def test_only_a_close_publishes(tmp_path, monkeypatch, shards):
    monkeypatch.chdir(tmp_path)
    tensors = {"a": torch.ones(1), "b": torch.ones(2)}
    dropped, closed = TensorWriter("dropped", None, shards), TensorWriter("closed", None, shards)
    monkeypatch.chdir("/")
    for name, tensor in tensors.items():
        dropped.add(name, tensor)
        closed.add(name, tensor)

    def in_child():
        with pytest.raises(ValueError, match="before fork"):
            closed.close()

    fork(in_child)()
    with pytest.warns(RuntimeWarning, match="'dropped' was not saved"):
        del dropped
    closed.close()
    closed.close()
    with pytest.raises(ValueError, match="is closed"):
        closed.add("c", torch.ones(1))
    assert os.listdir(tmp_path) == ["closed"]
    assert_same(load_file(tmp_path / "closed"), tensors)


def test_a_bad_path_is_refused_before_any_tensor(tmp_path):
    with pytest.raises(FileNotFoundError):
        TensorWriter(tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError):
        TensorWriter(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="shards need a folder"):
        TensorWriter(tmp_path / "file", max_shard_size="1G")


def test_threads_take_turns(path):
    tensors = {str(n): random_tensor(torch.uint8, 50_000, seed=n) for n in range(40)}

    def add(names):
        for name in names:
            out.add(name, tensors[name])

    with TensorWriter(path) as out:
        threads = [threading.Thread(target=add, args=([*tensors][n::4],)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_same(load_file(path), tensors)


@pytest.mark.parametrize("shards", [None, "100M"])
@in_new_process
def test_memory_does_not_grow_with_the_file(tmp_path, shards):
    tensor = torch.ones(2 * MIB)
    before = memory_status("VmHWM")
    with TensorWriter(tmp_path / "saved", None, shards) as out:
        out.add("forces a copy", torch.ones(1, dtype=torch.bool))
        for index in range(40):
            out.add(str(index), tensor)
    assert memory_status("VmHWM") - before < 160 * MIB
    assert ferry.verify(tmp_path / "saved").nbytes > 320 * MIB
