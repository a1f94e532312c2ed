"""tensorferry inspect."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from cli_support import PROGRAM, assert_refused, run
from safetensors_support import flip_bit, forge, write_index

from tensorferry.torch import save_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DATA = Path(__file__).parents[1] / "data"
STATE = {
    "weight": torch.ones(300, 4),
    "bias": torch.ones(3, dtype=torch.bfloat16),
    "scale": torch.tensor(2.0),
}
ROWS = [
    {"name": "bias", "dtype": "BF16", "shape": [3], "bytes": 6},
    {"name": "scale", "dtype": "F32", "shape": [], "bytes": 4},
    {"name": "weight", "dtype": "F32", "shape": [300, 4], "bytes": 4800},
]
HOSTILE = '\x1b[2J\x9b31m\r\nChecksums: yes\0"\\\x7f\u202e\u2028 $(x) %s é'


def inspect(path):
    result = run("inspect", path, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def save_shards(state, folder, save=save_file, suffix="safetensors"):
    folder.mkdir()
    for name, tensor in state.items():
        save({name: tensor}, folder / f"{name}.{suffix}")
    write_index(folder / f"x.{suffix}.index.json", {name: f"{name}.{suffix}" for name in state})


SAVERS = {
    "ours": (save_file, "safetensors", 1, True),
    "stock": (safetensors.torch.save_file, "safetensors", 1, False),
    "shards": (save_shards, "safetensors", 3, True),
    "zip": (torch.save, "torch", 1, True),
    "zips": (lambda state, path: save_shards(state, path, torch.save, "bin"), "torch", 3, True),
    "dcp": (lambda state, path: dcp.save(state, checkpoint_id=path), "DCP", 1, True),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_every_format_gives_the_same_listing(path, kind):
    save, name, files, has_checksums = SAVERS[kind]
    save(STATE, path)
    found = inspect(path)
    assert sorted(found.pop("tensors"), key=lambda row: row["name"]) == ROWS
    assert found == {
        "path": str(path),
        "format": name,
        "files": files,
        "totals": {"tensors": 3, "elements": 1204, "bytes": 4810},
        "dtypes": {
            "F32": {"tensors": 2, "elements": 1201, "bytes": 4804},
            "BF16": {"tensors": 1, "elements": 3, "bytes": 6},
        },
        "metadata": None,
        "checksums": has_checksums,
        "absent_tensors": 0,
        "unsupported": {},
    }
    lines = [line.split() for line in run("inspect", path).stdout.splitlines()]
    assert ["F32", "[300,", "4]", "4.688", "KiB", "weight"] in lines
    assert ["total", "3", "1,204", "4.697", "KiB"] in lines
    assert ["Checksums:", "yes" if has_checksums else "no"] in lines


def test_the_program_and_the_package_print_the_same(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.float8_e5m2, torch.int16, torch.half, torch.cfloat]
    state = {f"t{n}": torch.zeros([2] * 2 * n, dtype=each) for n, each in enumerate(dtypes)}
    save_shards(STATE | state, tmp_path / "model")
    safetensors.torch.save_file(
        {"bias": STATE["bias"]}, tmp_path / "model/bias.safetensors", {"k": "v"}
    )
    index = tmp_path / "model/x.safetensors.index.json"
    write_index(index, json.loads(index.read_text())["weight_map"] | {"tied": "t0.safetensors"})
    for flags in ([], ["--json"]):
        command = [sys.executable, "-m", "tensorferry", "inspect", index, *flags]
        assert run("inspect", index, *flags).stdout == subprocess.check_output(command, text=True)
    assert "in no shard: 1 tensor\nChecksums: for 8 tensors\n" in run("inspect", index).stdout


@pytest.mark.parametrize("as_zip", [False, True])
def test_names_and_metadata_stay_text(tmp_path, as_zip):
    path = tmp_path / os.fsdecode(b"\x1b\xff")
    if as_zip:
        torch.save({HOSTILE: torch.ones(1), f"{HOSTILE}k": HOSTILE}, path)
    else:
        save_file({HOSTILE: torch.ones(1)}, path, {f"{HOSTILE}k": HOSTILE})
    found = inspect(path)
    assert found["path"].endswith("\x1b\ufffd")
    assert (found["tensors"][0]["name"], found["metadata"]) == (HOSTILE, {f"{HOSTILE}k": HOSTILE})
    for flags in ([], ["--json"]):
        printed = subprocess.check_output([PROGRAM, "inspect", path, *flags]).decode()
        assert printed.replace("\n", "").isprintable()
    table = run("inspect", path).stdout
    assert table.count("\\x1b[2J\\x9b31m\\r\\nChecksums: yes\\x00") == 3 and "%s é" in table

    path.write_bytes(forge({HOSTILE: {"dtype": HOSTILE, "shape": [], "data_offsets": [0, 0]}}))
    result = run("inspect", path)
    assert_refused(result, 1, "unknown dtype")
    assert result.stderr[:-1].isprintable()


def test_what_is_no_tensor_is_shown_too(path):
    torch.save({"w": torch.ones(1), "step": 3, "args": argparse.Namespace()}, path)
    found = inspect(path)
    assert found["metadata"] == {"step": "3"}
    assert found["unsupported"] == {"args": "a Python object (argparse.Namespace)"}
    assert "  args: a Python object" in run("inspect", path).stdout


def test_it_reads_no_tensor(path):
    size = 1 << 40
    path.write_bytes(forge({"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
    os.truncate(path, path.stat().st_size + size)
    assert inspect(path)["totals"]["bytes"] == size


def test_safetensors_need_no_python(tmp_path):
    save_shards(STATE, tmp_path / "model")
    (tmp_path / "model/config.json").write_text("{}")
    shutil.copy(DATA / "version_1.safetensors", tmp_path)
    without = {"env": {"TENSORFERRY_PYTHON": "/absent"}, "cwd": tmp_path}
    for name in ("model", "model/x.safetensors.index.json", "version_1.safetensors"):
        assert "Checksums: yes" in run("inspect", name, **without).stdout
        assert "OK: all checksums match" in run("verify", name, **without).stdout
    flip_bit(tmp_path / "version_1.safetensors", -1)
    assert_refused(run("verify", ".", **without), 1, "does not match its checksum")
    torch.save(STATE, tmp_path / "model.pt")
    assert_refused(run("inspect", "model.pt", **without), 2, "/absent")


def test_bad_input_and_misuse(tmp_path, path):
    assert_refused(run("inspect"), 2, "one PATH")
    assert_refused(run("inspect", path, path), 2, "one PATH")
    assert_refused(run("inspect", path), 1, "No such file")
    assert_refused(run("inspect", tmp_path), 1, "No safetensors file")
    torch.save(STATE, path, _use_new_zipfile_serialization=False)
    assert_refused(run("inspect", path), 1, "legacy format")
    for save in (save_file, torch.save):
        save(STATE, path)
        with open("/dev/full", "w") as full:
            assert_refused(run("inspect", path, stdout=full), 1, "standard output")
        os.truncate(path, path.stat().st_size - 30)
        assert_refused(run("inspect", path), 1, path.name)
