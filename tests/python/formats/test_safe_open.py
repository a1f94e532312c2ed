"""safe_open on models, its read-ahead, and many handles at once."""

import errno
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors_support import assert_same, engine_count, random_tensor, save_shards
from support import MIB, count_descriptors, eventually, fork, in_new_process
from zip_support import drop_cache, flip_bit_in

import tensorferry as ferry
from tensorferry._formats.safetensors import read_ahead
from tensorferry.torch import safe_open, save_file

SIZE = 256 << 10


def layers(count=40):
    """Their names sort in one way as text, and in another as numbers."""
    return {
        f"layers.{(7 * index) % count}.w": random_tensor(torch.int16, SIZE // 2, seed=index)
        for index in range(count)
    }


def by_number(names):
    return sorted(names, key=lambda name: int(name.split(".")[1]))


def test_a_folder_or_an_index_opens_as_one_file(tmp_path):
    tensors = layers(9)
    index = save_shards(tensors, tmp_path, 3, {"note": "kept"})
    before = count_descriptors()
    for path in (tmp_path, index):
        with safe_open(path, "pt") as file:
            assert file.keys() == sorted(tensors)
            assert sorted(file.offset_keys()) == file.keys()
            assert file.metadata() == {"note": "kept"}
            assert_same({name: file.get_tensor(name) for name in tensors}, tensors)
            assert_same(file.get_tensors(), tensors)
            for name, tensor in tensors.items():
                assert torch.equal(file.get_slice(name)[5:9], tensor[5:9])
        assert count_descriptors() == before


def test_a_slice_outlives_its_handle_as_in_the_stock_library(path):
    save_file({"w": torch.arange(6)}, path)
    with safe_open(path, "pt") as file:
        part = file.get_slice("w")
    assert (part[2:4].tolist(), part[...].tolist()) == ([2, 3], list(range(6)))


@pytest.mark.parametrize("order", [sorted, list, by_number])
def test_names_in_order_are_read_ahead_and_each_only_once(tmp_path, order):
    tensors = layers()
    save_shards(tensors, tmp_path, 1)
    with safe_open(tmp_path, "pt") as file:
        before, names = engine_count("read_bytes"), order(tensors)
        loaded = {name: file.get_tensor(name) for name in names[:6]}
        eventually(lambda: engine_count("read_bytes") - before > 12 * SIZE)
        loaded |= {name: file.get_slice(name)[...] for name in names[6:]}
    assert engine_count("read_bytes") - before < (len(tensors) + 0.5) * SIZE
    assert_same(loaded, tensors)


def test_read_ahead_is_bounded_and_names_in_no_order_cost_little(path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 8 * SIZE)
    save_file(tensors := layers(), path)
    shuffled = random.Random(1).sample(list(tensors), 20)
    for names, most in [(list(tensors)[:20], 28), (shuffled, 39), (list(tensors)[:1], 1)]:
        with safe_open(path, "pt") as file:
            before = engine_count("read_bytes")
            for name in names:
                assert torch.equal(file.get_tensor(name), tensors[name])
        assert engine_count("read_bytes") - before < (most + 0.5) * SIZE


def test_a_name_that_is_asked_for_again_gets_a_tensor_of_its_own(path):
    save_file(tensors := layers(), path)
    with safe_open(path, "pt") as file:
        for name in [*tensors, *tensors]:
            for _ in range(2):
                found = file.get_tensor(name)
                assert torch.equal(found, tensors[name])
                found.zero_()


def test_what_is_read_ahead_in_inference_mode_can_be_trained_later(path):
    save_file({name: torch.ones(4) for name in "abc"}, path)
    with safe_open(path, "pt") as file:
        with torch.inference_mode():
            file.get_tensor("a"), file.get_tensor("b")
        assert file.get_tensor("c").requires_grad_().requires_grad


def test_threads_share_a_handle_as_in_transformers(path):
    save_file(tensors := layers(), path)
    names = by_number(tensors)
    for _ in range(10):
        drop_cache(path)
        with safe_open(path, "pt") as file, ThreadPoolExecutor(4) as pool:
            loaded = dict(zip(names, pool.map(file.get_tensor, names), strict=True))
        assert_same(loaded, tensors)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_from_where_its_parent_was(path):
    save_file(tensors := layers(), path)
    drop_cache(path)
    names = list(tensors)

    def finish():
        for name in names[10:]:
            assert file.get_tensor(name).numpy().tobytes() == tensors[name].numpy().tobytes()
        file.__exit__()

    file = safe_open(path, "pt")
    for name in names[:10]:
        file.get_tensor(name)
    fork(finish)()
    finish()


def take_all_but(path, tensors, bad, error):
    with safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            if name == bad:
                with pytest.raises(error):
                    file.get_tensor(name)
            else:
                assert torch.equal(file.get_tensor(name), tensor)


def test_damage_that_is_read_ahead_spares_the_other_tensors(path):
    save_file(tensors := layers(), path)
    bad = list(tensors)[15]
    flip_bit_in(path, tensors[bad])
    take_all_but(path, tensors, bad, ferry.ChecksumError)


@in_new_process
def test_a_bad_sector_that_is_read_ahead_spares_the_other_tensors(path, device):
    save_file(tensors := layers(), path)
    bad = list(tensors)[15]
    device.bad_offset = path.read_bytes().index(tensors[bad].numpy().tobytes()) + SIZE // 2
    device.errno = errno.EIO
    take_all_but(path, tensors, bad, OSError)


@in_new_process
def test_more_handles_than_descriptors_each_keep_their_own_file(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    large = torch.arange(2 * MIB)  # Too large for the page cache, so it takes two descriptors.
    save_file({"w": large}, tmp_path / "large")
    for name in ("replaced", "removed", "moved", "cut"):
        save_file({"w": torch.arange(5000)}, tmp_path / name, atomic=False)
    os.chdir(tmp_path)
    first = {name: safe_open(name, "pt") for name in ("replaced", "removed", "moved", "cut")}
    os.chdir("/")
    handles = [safe_open(tmp_path / "large", "pt") for _ in range(1200)]
    assert [file.get_slice("w")[at].item() for at, file in enumerate(handles)] == list(range(1200))
    assert torch.equal(handles[0].get_tensor("w"), large)
    assert count_descriptors() < 512

    save_file({"w": torch.zeros(5000, dtype=torch.int64)}, tmp_path / "replaced")
    (tmp_path / "removed").unlink()
    (tmp_path / "moved").rename(tmp_path / "elsewhere")
    os.truncate(tmp_path / "cut", 8192)
    (tmp_path / "cut").unlink()
    with pytest.raises(ferry.FormatError):
        first.pop("cut").get_tensor("w")
    for file in first.values():
        assert torch.equal(file.get_tensor("w"), torch.arange(5000))
        assert file.get_slice("w")[10::2000].tolist() == [10, 2010, 4010]
