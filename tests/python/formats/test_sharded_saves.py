"""Saving a folder of shards."""

import errno
import json
import os
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors
import torch
from interrupts import at_every_line, noting, press_ctrl_c, through_every_line
from safetensors_support import assert_same, random_tensor
from saves import add_each, load_shards, save_shards, shard_names

import tensorferry as ferry
import tensorferry.numpy
from tensorferry._convert import sources
from tensorferry._formats.safetensors import loading
from tensorferry.torch import load_file, save_file

each_saver = pytest.mark.parametrize("save", [save_file, add_each])


@each_saver
def test_tensors_fill_shards_in_order_and_the_index_lists_them(tmp_path, save):
    groups = [{"z": 600, "y": 424, "none": 0}, {"x": 1}, {"large": 5000}, {'"\n': 9, "é": 9}]
    tensors = {k: random_tensor(torch.uint8, n) for group in groups for k, n in group.items()}
    folder = tmp_path / "new" / "model"
    save(tensors, folder, metadata={"format": "pt"}, max_shard_size="1K")
    *shards, index = shard_names(4)
    assert sorted(os.listdir(folder)) == shard_names(4)
    assert json.loads((folder / index).read_text()) == {
        "metadata": {"total_size": 6043},
        "weight_map": {name: shards[at] for at, group in enumerate(groups) for name in group},
    }
    for shard, group in zip(shards, groups, strict=True):
        with safetensors.safe_open(folder / shard, "pt") as file:
            assert (file.keys(), file.metadata()) == (sorted(group), {"format": "pt"})
    assert list(load_file(folder)) == list(tensors)
    assert_same(load_file(folder), tensors)
    assert ferry.verify(folder).checksummed == len(tensors)


@each_saver
def test_only_the_old_model_is_removed(tmp_path, save):
    others = ["config.json", "model-00001-of-00002.fp16.safetensors", "vae.safetensors"]
    for name in others:
        (tmp_path / name).write_text(name)
    for edition, count in enumerate([3, 3, 2, 1, 1, 2]):
        save_shards(tmp_path, edition, count, save)
        assert load_shards(tmp_path) == edition
        assert sorted(os.listdir(tmp_path)) == sorted(others + shard_names(count))
    assert [(tmp_path / name).read_text() for name in others] == others


@pytest.mark.parametrize("count", [1, 2])
def test_old_shards_that_count_from_zero_are_removed(tmp_path, count):
    for number in range(3):
        (tmp_path / f"model-{number:05}-of-00002.safetensors").write_text("old")
    save_shards(tmp_path, 1, count)
    assert sorted(os.listdir(tmp_path)) == shard_names(count)


@pytest.mark.parametrize("way", ["load", "convert"])
def test_a_save_between_the_opening_of_two_shards_mixes_no_models(tmp_path, monkeypatch, way):
    save_shards(tmp_path, 1, 2)
    *_, second, index = shard_names(2)
    os.utime(tmp_path / index, (0, 0))
    module, name = (loading, "KeptReader") if way == "load" else (sources, "add_safetensors")
    open_shard = getattr(module, name)

    def save_first(*arguments):
        if str(tmp_path / second) in arguments:
            save_shards(tmp_path, 2, 2)
        return open_shard(*arguments)

    monkeypatch.setattr(module, name, save_first)
    with pytest.raises(OSError, match="replaced while") as caught, ExitStack() as files:
        load_file(tmp_path) if way == "load" else sources.read_contents(str(tmp_path), files)
    assert caught.value.errno == errno.ESTALE


def test_links_to_a_cache_are_replaced_and_their_targets_kept(tmp_path):
    save_shards(tmp_path / "blobs", 1, 2)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in shard_names(2):
        (snapshot / name).symlink_to(tmp_path / "blobs" / name)
    save_shards(snapshot, 2, 2)
    assert (load_shards(tmp_path / "blobs"), load_shards(snapshot)) == (1, 2)


def test_a_private_model_stays_private(tmp_path):
    save_shards(tmp_path, 0, 1)
    (tmp_path / "model.safetensors").chmod(0o600)
    for count in (1, 2, 2, 3, 1):
        save_shards(tmp_path, 1, count)
        assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*.safetensors")} == {0o600}


def test_a_shard_whose_index_never_came_is_no_model(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "model-00001-save-0123abcd.safetensors")
    with pytest.raises(FileNotFoundError, match="No safetensors file or shard index"):
        load_file(tmp_path)


def test_numpy_arrays_are_sharded_with_progress_over_all(tmp_path):
    arrays, shown = {str(n): np.full(100, n, ">i4") for n in range(3)}, []
    tensorferry.numpy.save_file(
        arrays, tmp_path, max_shard_size=400, progress=lambda *at: shown.append(at)
    )
    assert sorted(os.listdir(tmp_path)) == shard_names(3)
    assert [array.sum() for array in tensorferry.numpy.load_file(tmp_path).values()] == [
        0,
        100,
        200,
    ]
    assert (shown[0], shown[-1], shown) == ((0, 1200), (1200, 1200), sorted(shown))


@each_saver
@pytest.mark.parametrize(
    ("size", "error"),
    [(0, ValueError), (-1, ValueError), ("five", ValueError), (1.5, TypeError), (True, TypeError)],
)
def test_a_bad_size_is_refused(tmp_path, save, size, error):
    with pytest.raises(error, match="size"):
        save({}, tmp_path / "model", max_shard_size=size)
    assert os.listdir(tmp_path) == []


def test_a_failed_first_save_takes_its_folder_away(tmp_path):
    with pytest.raises(TypeError):
        add_each(
            {"a": torch.ones(2), "b": torch.ones(2), "c": 3}, tmp_path / "new", max_shard_size=4
        )
    assert os.listdir(tmp_path) == []


def test_saves_that_overlap_leave_one_whole_model(tmp_path):
    def save_often(edition):
        for count in (2, 3, 1, 2) * 3:
            save_shards(tmp_path, edition, count)
        finished.append(edition)

    finished = []
    threads = [threading.Thread(target=save_often, args=(edition,)) for edition in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 3 and load_shards(tmp_path) in finished
    assert sorted(os.listdir(tmp_path)) == shard_names(2)


@each_saver
@pytest.mark.filterwarnings("ignore:.*Writer was never closed")
def test_ctrl_c_at_any_line(tmp_path, save):
    save_shards(tmp_path, 0, 2)
    for place, error in at_every_line(lambda: save_shards(tmp_path, 1, 2, save), press_ctrl_c):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt) and load_shards(tmp_path) in (0, 1)
    del error
    assert sorted(os.listdir(tmp_path)) == shard_names(2)


def test_a_signal_handler_saves_at_every_line(tmp_path):
    def handler():
        save_shards(tmp_path, 2, 1)
        assert load_shards(tmp_path) == 2

    through_every_line(lambda: save_shards(tmp_path, 1, 2, add_each), handler)
    assert load_shards(tmp_path) in (1, 2)
    assert sorted(os.listdir(tmp_path)) in (shard_names(1), shard_names(2))
