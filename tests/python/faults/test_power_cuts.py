"""After a power cut at any point, a path holds the old checkpoint or the new one."""

import functools
import itertools
import multiprocessing
import os
from pathlib import Path

import pytest
from fork_server import in_forked_process
from power_cuts import History, editions_after_cuts
from saves import (
    KINDS,
    dcp,
    load_dcp,
    load_shards,
    our_dcp,
    save_shards,
    shard_names,
    tensors,
    torch,
)

import tensorferry as ferry

OLD, NEW = 1, 2


def record(tmp_path, save, has_old=True):
    """Gives the history of a save, and the call that loads every outcome of it."""
    folder = tmp_path / f"live-{len(list(tmp_path.iterdir()))}"
    folder.mkdir()
    if has_old:
        save(str(folder / "saved"), OLD)
    history = History(folder, lambda: save(str(folder / "saved"), NEW))

    def editions(load):
        return editions_after_cuts(history, tmp_path / "cut", lambda cut: load(str(cut / "saved")))

    return history, editions


@pytest.mark.parametrize("name", KINDS)
@in_forked_process
def test_a_save_is_all_or_nothing(calls, tmp_path, name):
    save, load = KINDS[name]
    assert record(tmp_path, save)[1](load) == ({OLD, NEW}, {NEW})
    assert record(tmp_path, save, has_old=False)[1](load) == ({None, NEW}, {NEW})


@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (1, 2), (2, 1)])
@in_forked_process
def test_a_sharded_folder_holds_the_old_model_or_the_new(calls, tmp_path, old, new):
    def save(path, edition):
        save_shards(path, edition, old if edition == OLD else new)

    def load_and_save_again(path):
        edition = load_shards(path)
        report = ferry.verify(path)
        assert report.checksummed == report.items
        if next(is_sampled):
            save_shards(path, 3, 2)
            left = [name for name in sorted(os.listdir(path)) if not name.startswith(".")]
            assert (load_shards(path), left) == (3, shard_names(2))
        return edition

    is_sampled = itertools.cycle([True] + [False] * 16)  # Real saves are slow.
    assert record(tmp_path, save)[1](load_and_save_again) == ({OLD, NEW}, {NEW})


@in_forked_process
def test_part_of_a_first_sharded_model_never_loads(calls, tmp_path):
    def load(path):
        try:
            return load_shards(path)
        except ferry.FormatError:
            assert "model.safetensors.index.json" not in os.listdir(path)
            return None

    _, editions = record(tmp_path, functools.partial(save_shards, count=2), has_old=False)
    assert editions(load) == ({None, NEW}, {NEW})


def save_as_rank(rank, path, edition):
    rendezvous = f"file://{Path(path).parents[1]}/rendezvous-{edition}"
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    dcp.save(tensors(edition), storage_writer=our_dcp.Writer(path))
    torch.distributed.destroy_process_group()


def save_from_two_ranks(path, edition):
    start = functools.partial(multiprocessing.get_context("fork").Process, target=save_as_rank)
    ranks = [start(args=(rank, path, edition)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


@in_forked_process
def test_the_files_of_two_ranks_never_mix(calls, tmp_path):
    _, editions = record(tmp_path, save_from_two_ranks)
    assert len(list(tmp_path.glob("live-*/saved/*.distcp"))) == 2
    assert editions(load_dcp) == ({OLD, NEW}, {NEW})


@in_forked_process
def test_a_synced_file_keeps_its_name_and_its_bytes(calls, tmp_path):
    def write_and_sync(path, edition):
        with ferry.File(path, "w") as file:
            file.write(bytes([edition]) * 5000, 1)
            file.sync()

    _, editions = record(tmp_path, write_and_sync, has_old=False)
    _, afterwards = editions(lambda path: Path(path).read_bytes())
    assert afterwards == {b"\0" + bytes([NEW]) * 5000}


@pytest.mark.parametrize("name", ["safetensors", "dcp"])
@in_forked_process
def test_the_rig_notices_the_lack_of_any_one_sync(calls, tmp_path, name):
    save, load = KINDS[name]
    history, editions = record(tmp_path, save)
    whole = history.events
    syncs = [at for at, event in enumerate(whole) if event.kind == "sync"]
    assert len(syncs) >= 2
    for at in syncs:
        history.events = whole[:at] + whole[at + 1 :]
        with pytest.raises((AssertionError, ferry.FormatError)):
            assert editions(load) == ({OLD, NEW}, {NEW})
