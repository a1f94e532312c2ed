"""When loads go through the page cache, and the memory that kept tensors hold."""

import os
from pathlib import Path

import numpy as np
import pytest
from mounts import mounted, needs_root, two_nodes
from support import KIB, MIB, in_new_process, memory_status, require, run_python

import tensorferry as ferry
from tensorferry._native import allocate_arena, default_engine
from tensorferry.numpy import load_file, save_file

LARGE = 32 * MIB


def save_cold(path, size):
    save_file({"w": np.ones((size // 4096, 4096), np.uint8)}, path)
    drop_cache(path)


def drop_cache(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_drive(call):
    def count():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    before = count()
    call()
    return count() - before


def share_cached(path):
    before = default_engine().stats()["cached_bytes"]
    assert load_file(path)["w"].all()
    return (default_engine().stats()["cached_bytes"] - before) / LARGE


def test_a_small_file_is_read_once_and_a_large_one_leaves_the_cache_alone(path):
    save_cold(path, 4 * MIB)
    assert from_drive(lambda: load_file(path)) >= 4 * MIB
    assert from_drive(lambda: load_file(path)) < MIB
    save_cold(path, LARGE)
    load_file(path)
    assert from_drive(lambda: load_file(path)) > 0.8 * LARGE


def test_slices_of_a_large_file_are_read_once(path):
    ours = require("tensorferry.torch")
    save_cold(path, LARGE)
    with ours.safe_open(path, "pt") as file:

        def take_rows():
            for row in range(100, 8000, 100):
                assert file.get_slice("w")[row : row + 2].all()

        assert from_drive(take_rows) < LARGE / 8
        assert from_drive(take_rows) == 0


@pytest.mark.parametrize(("ranks", "shares"), [("4", True), ("1", False), ("many", False)])
def test_ranks_on_one_node_share_the_cache(path, monkeypatch, ranks, shares):
    save_cold(path, LARGE)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    load_file(path)
    assert (from_drive(lambda: load_file(path)) < LARGE / 4) == shares


@pytest.mark.filterwarnings("ignore:.*torch.distributed is (disabled|unavail)")
def test_ranks_share_a_zip_and_replicated_dcp_tensors_too(tmp_path, monkeypatch):
    torch, ours, storage = map(require, ("torch", "tensorferry.torch", "tensorferry.dcp"))
    dcp, state = require("torch.distributed.checkpoint"), {"w": torch.ones(LARGE // 4)}
    ours.save(state, tmp_path / "m.pt")
    dcp.save(state, storage_writer=storage.Writer(tmp_path / "dcp"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for load in (
        lambda: ours.load(tmp_path / "m.pt"),
        lambda: dcp.load(state, storage_reader=storage.Reader(tmp_path / "dcp")),
    ):
        assert from_drive(load) > 0.8 * LARGE
        assert from_drive(load) < LARGE / 4


def test_insisting_on_direct_io_keeps_the_cache_out(path):
    save_cold(path, MIB)
    code = """
        import sys, tensorferry.numpy
        tensorferry.numpy.load_file(sys.argv[1])
        print(tensorferry._native.default_engine().stats()["cached_bytes"])
        """
    child = run_python(code, path, TENSORFERRY_DIRECT="on", LOCAL_WORLD_SIZE="4")
    assert (child.stdout, child.stderr) == ("0\n", "")


@pytest.mark.usefixtures("may_mount")
@in_new_process
def test_a_fuse_mount_is_read_through_the_cache(tmp_path):
    with two_nodes(tmp_path) as (mount, _):
        save_cold(tmp_path / "backing/m", LARGE)
        assert share_cached(mount / "m") >= 1


@pytest.mark.usefixtures("may_mount")
@in_new_process
def test_what_is_cached_under_an_overlay_is_seen(tmp_path):
    for name in ("lower", "other"):
        (tmp_path / name).mkdir()
    save_cold(tmp_path / "lower/m", LARGE)
    layers = f"lowerdir={tmp_path}/lower:{tmp_path}/other"
    with mounted(tmp_path / "merged", "mount", "-t", "overlay", "-o", layers, "overlay") as mount:
        assert share_cached(mount / "m") < 0.2
        (mount / "m").read_bytes()
        assert share_cached(mount / "m") >= 1


@pytest.fixture
def is_root():
    needs_root()


@pytest.mark.usefixtures("is_root")
@in_new_process
def test_what_is_cached_of_another_users_file_is_seen(tmp_path):
    save_cold(tmp_path / "m", LARGE)
    (tmp_path / "m").chmod(0o644)
    tmp_path.chmod(0o755)
    load_file(tmp_path / "m", keys=[])  # Imports all that a load needs.
    os.chdir(tmp_path)
    os.seteuid(65534)
    assert share_cached("m") < 0.2
    Path("m").read_bytes()
    assert share_cached("m") >= 1


def physical_pages_are_huge(array):
    """Whether its first page is part of a huge one, which would then be allocated whole."""
    page = os.sysconf("SC_PAGE_SIZE")
    with open("/proc/self/pagemap", "rb", 0) as frames, open("/proc/kpageflags", "rb", 0) as flags:
        entry = os.pread(frames.fileno(), 8, array.ctypes.data // page * 8)
        frame = int.from_bytes(entry, "little") % (1 << 55)
        return bool(int.from_bytes(os.pread(flags.fileno(), 8, frame * 8), "little") >> 22 & 1)


@pytest.mark.usefixtures("may_mount")  # A root that may also see physical pages.
@in_new_process
def test_a_kept_tensor_holds_only_its_own_pages(path):
    save_file({str(at): np.full(128 * KIB, at, np.uint8) for at in range(32)}, path)
    load_file(path)
    before = memory_status("VmRSS")
    kept = [load_file(path)[str(at % 32)] for at in range(100)]
    assert memory_status("VmRSS") - before < 16 * MIB
    assert sum(map(physical_pages_are_huge, kept)) < 10
    assert all((array == at % 32).all() for at, array in enumerate(kept))


def count_mappings():
    return Path("/proc/self/maps").read_text().count("\n")


@pytest.mark.parametrize("tensors", [2, 64])
def test_kept_tensors_do_not_each_cost_a_mapping(path, tensors):
    save_file({str(at): np.full(128 * KIB, at, np.uint8) for at in range(tensors)}, path)
    load_file(path)
    before = count_mappings()
    kept = [array for _ in range(640 // tensors) for array in list(load_file(path).values())[::2]]
    assert count_mappings() - before < len(kept) / 8
    assert all((array == 2 * at % tensors).all() for at, array in enumerate(kept))


@in_new_process
def test_two_hundred_thousand_can_be_kept():
    """The memory is never touched, so it takes no room."""
    kept = [each for _ in range(2000) for each in allocate_arena([128 * KIB] * 200)[::2]]
    assert len(kept) == 200_000
    assert count_mappings() < 10_000
    assert len(memoryview(ferry.empty(MIB))) == MIB
