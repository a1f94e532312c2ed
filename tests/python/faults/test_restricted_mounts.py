"""Every kind of save works on a mount that refuses things, as safely as the mount allows."""

import errno
import json
import logging
import os
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cli_support
import numpy as np
import pytest
from fork_server import in_forked_process
from mounts import needs_mounts
from restricted import BUCKET, BUCKET_THAT_KEEPS_ALL, in_place_warnings, restricted
from saves import KINDS, add_each, load_shards, optim, ours, save_shards, torch
from support import MIB, eventually, missing, noise, require

import tensorferry as ferry
import tensorferry.numpy

stock = require("safetensors.torch")

ATOMIC = [
    "in_order",
    "in_order,uncached",
    "no_truncate",
    "no_rename_open",
    "fsyncdir_unsupported",
    "fsyncdir_invalid",
    "in_order,no_rename_open,no_truncate,no_chmod,no_fsync,fsyncdir_unsupported",
]
NEVER_ATOMIC = ["no_rename", "rename_is_xdev", "no_hidden", "write_only", BUCKET]
ATOMIC_WHEN_NEW = ["no_replace", "no_replace,in_order"]


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    needs_mounts()
    program = tmp_path_factory.mktemp("rig") / "restricted_mount"
    source = Path(__file__).parents[1] / "support/restricted_mount.c"
    compiler = shutil.which(os.environ.get("CC", "cc")) or missing("a C compiler")
    if not os.path.exists("/usr/include/fuse3/fuse.h"):
        missing("libfuse3-dev")
    subprocess.run([compiler, "-D_GNU_SOURCE", "-o", program, source, "-lfuse3"], check=True)
    return program


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def assert_only_checkpoints(backing):
    """FUSE hides a file that is removed before its daemon has heard of the close, for a moment."""
    eventually(lambda: not any(".fuse_hidden" in name for name in files_in(backing)))
    names = files_in(backing)
    assert [name for name in names if not name.endswith(".distcp")] == sorted(
        [*KINDS, "dcp/.metadata"]
    ), names
    assert len(names) == len(KINDS) + 2


def save_each(folder, edition, **options):
    for name, kind in KINDS.items():
        kind.save(str(folder / name), edition, **options)


def assert_each_holds(folder, edition):
    assert {kind.load(str(folder / name)) for name, kind in KINDS.items()} == {edition}


@pytest.fixture(autouse=True)
def swap_elsewhere(tmp_path):
    (tmp_path / "swap").mkdir()


def mount(rig, tmp_path, restrictions):
    os.environ["FERRY_TEST_SWAP_DIR"] = str(tmp_path / "swap")
    logging.getLogger("tensorferry").disabled = True
    return restricted(rig, tmp_path, restrictions)


@pytest.mark.parametrize("restrictions", ATOMIC + NEVER_ATOMIC + ATOMIC_WHEN_NEW)
@in_forked_process
def test_every_save_works_and_warns_once_if_not_atomic(rig, tmp_path, restrictions):
    backing = tmp_path / "backing"
    with mount(rig, tmp_path, restrictions) as folder:
        with in_place_warnings() as when_new:
            save_each(folder, 1)
        with in_place_warnings() as when_replacing:
            save_each(folder, 2)
        assert_each_holds(folder, 2)
        # Where the obstacle is a folder's, DCP's folder has its own.
        once = 2 if restrictions in ("no_hidden", "write_only") else 1
        assert len(when_new) == once * (restrictions in NEVER_ATOMIC)
        assert len(when_replacing) == (restrictions in ATOMIC_WHEN_NEW)
        assert all(str(folder) in message for message in when_new + when_replacing)
        assert_only_checkpoints(backing)

        if restrictions in ATOMIC:
            save_each(folder, 3, atomic=True)
        else:
            before = files_in(backing)
            for name, kind in KINDS.items():
                with pytest.raises(
                    OSError, match="cannot be replaced atomically, because"
                ) as error:
                    kind.save(str(folder / name), 3, atomic=True)
                assert str(folder / name) in str(error.value)
            eventually(lambda: files_in(backing) == before)
    assert_each_holds(backing, 3 if restrictions in ATOMIC else 2)
    for name in ("numpy", "safetensors", "zip", "async", "dcp", "adamw", "offload"):
        ferry.verify(backing / name)
    assert zipfile.ZipFile(backing / "zip").testzip() is None
    for name in ("adamw", "offload"):
        assert stock.load_file(backing / name)


@pytest.mark.parametrize("restrictions", [ATOMIC[-1], "no_replace", "no_hidden", BUCKET])
@in_forked_process
def test_shards_replace_the_old_ones(rig, tmp_path, restrictions):
    backing = tmp_path / "backing" / "model"
    with mount(rig, tmp_path, restrictions) as folder, in_place_warnings() as warned:
        for edition, count in enumerate([2, 2, 1, 1, 3]):
            save_shards(folder / "model", edition, count, (ours.save_file, add_each)[edition % 2])
            assert load_shards(folder / "model") == edition
            eventually(lambda n=count: len(list(backing.glob("*.safetensors"))) == n)
        if restrictions not in ATOMIC:
            with pytest.raises(OSError, match="cannot be replaced atomically"):
                save_shards(folder / "model", 9, 2, atomic=True)
        eventually(lambda: len(files_in(backing)) == 4)
    assert (load_shards(backing), len(warned)) == (4, restrictions not in ATOMIC)


@in_forked_process
def test_trials_do_not_pile_up_where_files_are_renamed_but_never_removed(rig, tmp_path):
    with mount(rig, tmp_path, "no_unlink") as folder:
        for edition in (1, 2):
            KINDS["zip"].save(folder / "zip", edition, atomic=True)
        with pytest.raises(OSError, match="choose a directory on a local drive"):
            ferry.Store(folder)
        assert KINDS["zip"].load(folder / "zip") == 2
    assert files_in(tmp_path / "backing") == [".tensorferry-trial", "zip"]


@in_forked_process
def test_doctor_does_not_approve_a_mount_that_removes_nothing_for_swapping(rig, tmp_path):
    with mount(rig, tmp_path, "no_unlink") as folder:
        result = cli_support.run("doctor", folder, "--json")
    saves = json.loads(result.stdout)["checks"]["saves"]
    assert (saves["status"], saves["atomic"]) == ("note", True)


@in_forked_process
def test_finding_out_leaves_nothing_where_nothing_can_be_removed(rig, tmp_path):
    with mount(rig, tmp_path, BUCKET_THAT_KEEPS_ALL) as folder, in_place_warnings():
        save_each(folder, 1)
        assert_each_holds(folder, 1)
    assert_only_checkpoints(tmp_path / "backing")


@pytest.mark.parametrize("restrictions", ["in_order", BUCKET])
@in_forked_process
def test_large_and_awkward_tensors_give_the_same_bytes(rig, tmp_path, restrictions, backend):
    os.environ["TENSORFERRY_BACKEND"] = backend
    large = torch.frombuffer(bytearray(noise(20 * MIB + 3)), dtype=torch.uint8)
    state = {
        "odd": large[1:],
        "empty": torch.zeros(0),
        "strided": torch.randn(700, 900).t(),
        "half": torch.randn(333).half(),
        "conjugate": torch.randn(70_000, dtype=torch.complex64).conj(),
    }
    shown = []
    with mount(rig, tmp_path, restrictions) as folder, in_place_warnings():
        for place in (tmp_path, folder):
            ours.save(state, place / "zip")
            ours.save_file(state, place / "safetensors", progress=lambda *at: shown.append(at))
            with ferry.Writer(place / "writer") as out:
                for tensor in state.values():
                    out.write(tensor)
            swapped = {"a": np.arange(9, dtype=">f8"), "b": np.arange(5, dtype="<i2")}
            tensorferry.numpy.save_file(swapped, place / "numpy")
        assert tensorferry.numpy.load_file(folder / "numpy")["a"].tolist() == list(range(9))
    for name in ("zip", "safetensors", "writer"):
        assert (tmp_path / "backing" / name).read_bytes() == (tmp_path / name).read_bytes(), name
    assert shown[-1] == (sum(each.nbytes for each in state.values()),) * 2


@pytest.mark.parametrize("offloaded", [False, True])
@in_forked_process
def test_state_of_many_batches_and_mixed_dtypes(rig, tmp_path, offloaded):
    def make():
        torch.manual_seed(0)
        dtypes = [torch.bfloat16, torch.float32] * 2
        params = [torch.nn.Parameter(torch.randn(400_001, dtype=dtype)) for dtype in dtypes]
        if offloaded:
            return params, optim.offload(torch.optim.Adam(params), tmp_path / "swap", "4M")
        return params, optim.AdamW(params, swap_dir=tmp_path / "swap", memory_limit="4M")

    (params, saved), (_, loaded) = make(), make()
    for param in params:
        param.grad = torch.randn_like(param)
    saved.step()
    with mount(rig, tmp_path, BUCKET) as folder, in_place_warnings():
        saved.save_state(folder / "state")
        loaded.load_state(folder / "state")
    torch.testing.assert_close(
        loaded.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("restrictions", ["in_order", "no_rename_open", "no_replace", BUCKET])
@in_forked_process
def test_a_failed_save_leaves_no_litter(rig, tmp_path, restrictions):
    is_atomic = restrictions in ATOMIC
    with mount(rig, tmp_path, restrictions) as folder, in_place_warnings():
        ferry.write(folder / "old", b"old")
        for name in ("new", "old"):
            with pytest.raises(ZeroDivisionError), ferry.Writer(folder / name) as out:
                out.write(bytes(40 * MIB))
                raise ZeroDivisionError
        eventually(lambda: files_in(tmp_path / "backing") == ["old"])
        assert ((folder / "old").read_bytes() == b"old") == is_atomic


@pytest.mark.parametrize("restrictions", ["no_rename", "no_rename_large", BUCKET])
@in_forked_process
def test_threads_that_save_to_one_path_do_not_mix(rig, tmp_path, restrictions):
    contents = [bytes([n]) * (300_000 * n) for n in (1, 2, 3)]
    rounds = 3 if restrictions == "no_rename_large" else 16  # Its refusals are waited out.
    with (
        mount(rig, tmp_path, restrictions) as folder,
        in_place_warnings(),
        ThreadPoolExecutor() as pool,
    ):
        for name in (str(turn // 2) for turn in range(rounds)):
            list(pool.map(ferry.write, [folder / name] * 3, contents))
            assert (tmp_path / "backing" / name).read_bytes() in contents


@pytest.mark.parametrize(
    "restrictions",
    ["in_order", "no_truncate", "no_rename_open", "write_only", BUCKET, BUCKET_THAT_KEEPS_ALL],
)
@in_forked_process
def test_a_store_that_could_not_work_is_refused_at_once(rig, tmp_path, restrictions):
    with mount(rig, tmp_path, restrictions) as folder:
        with pytest.raises(OSError, match="choose a directory on a local drive") as error:
            ferry.Store(folder)
        assert str(folder) in str(error.value)
        eventually(lambda: files_in(tmp_path / "backing") == [])


@in_forked_process
def test_a_rename_that_is_refused_only_at_the_end(rig, tmp_path):
    with mount(rig, tmp_path, "no_rename_large") as folder:
        ferry.write(folder / "file", b"old")
        with pytest.raises(OSError, check=lambda error: error.errno == errno.EXDEV):
            ferry.write(folder / "file", noise(MIB), atomic=True)
        assert (folder / "file").read_bytes() == b"old"
        with in_place_warnings() as warned:
            ferry.write(folder / "file", noise(3 * MIB + 1))
        assert len(warned) == 1
        eventually(lambda: files_in(tmp_path / "backing") == ["file"])
    assert (tmp_path / "backing" / "file").read_bytes() == noise(3 * MIB + 1)


@pytest.mark.parametrize(
    ("restrictions", "status", "lacks"),
    [
        ("nothing", "ok", set()),
        ("no_rename_open", "note", set()),
        ("fsyncdir_unsupported", "note", {"durable_names"}),
        ("in_order", "warning", {"any_order"}),
        ("no_replace", "warning", {"atomic"}),
        (BUCKET_THAT_KEEPS_ALL, "warning", {"atomic", "atomic_when_new", "any_order"}),
    ],
)
@in_forked_process
def test_doctor_says_what_a_directory_can_promise(rig, tmp_path, restrictions, status, lacks):
    with mount(rig, tmp_path, restrictions) as folder:
        result = cli_support.run("doctor", folder, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    saves = json.loads(result.stdout)["checks"]["saves"]
    assert saves["status"] == status
    assert {key for key, value in saves.items() if value is False} == {"local", *lacks}
    assert files_in(tmp_path / "backing") == []


def test_convert_writes_to_a_bucket(rig, tmp_path):
    """The source is read twice there, since the checksums must be written first."""
    state = {"large": torch.randn(1500, 1000).T, "mask": torch.tensor([1e9, 1])}
    torch.save(state, tmp_path / "source")
    with restricted(rig, tmp_path, BUCKET) as folder:
        done = cli_support.run("convert", tmp_path / "source", folder / "out", "--dtype=float16")
    assert done.returncode == 0, done.stderr
    in_place, overflow = done.stderr.splitlines()
    assert in_place.startswith("tensorferry: ") and "in place" in in_place
    assert "'mask': 1 value overflowed" in overflow
    assert ferry.verify(tmp_path / "backing/out").checksummed == 2
    found = stock.load_file(tmp_path / "backing/out")
    assert all(torch.equal(found[name], tensor.half()) for name, tensor in state.items())
