"""tensorferry.verify, and the command that runs it."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from cli_support import PROGRAM, assert_refused, run
from safetensors_support import flip_bit, write_index
from support import run_python

import tensorferry as ferry
from tensorferry.torch import save_file

STATE = {"a": torch.arange(5000.0), "b": torch.ones(3)}


@pytest.fixture
def sound(tmp_path):
    save_file(STATE, tmp_path / "sound.safetensors")
    return tmp_path / "sound.safetensors"


def test_the_report_says_whether_there_were_checksums(sound):
    assert ferry.verify(sound) == ("safetensors", 1, 2, sound.stat().st_size, 2, ())
    safetensors.torch.save_file(STATE, sound)
    assert ferry.verify(sound) == ("safetensors", 1, 2, sound.stat().st_size, 0, ())


def test_a_folder_is_searched_for_every_format(tmp_path, sound):
    (tmp_path / "step 1").mkdir()
    torch.save(STATE, tmp_path / "step 1" / "optimizer.pt")
    torch.save(STATE, tmp_path / "shard.bin")
    write_index(tmp_path / "pytorch_model.bin.index.json", dict.fromkeys(STATE, "shard.bin"))
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.save(STATE, checkpoint_id=tmp_path / "distributed")
    (tmp_path / "legacy.pt").write_bytes(pickle.dumps(1))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "._sound.safetensors").write_text("hidden")

    report = ferry.verify(tmp_path)
    parts = [sound, tmp_path / "step 1", tmp_path / "shard.bin", tmp_path / "distributed"]
    assert report.items == sum(ferry.verify(part).items for part in parts)
    assert report.skipped == (str(tmp_path / "legacy.pt"),)
    for name in [sound.name, "step 1/optimizer.pt", "shard.bin", "distributed/__0_0.distcp"]:
        flip_bit(tmp_path / name, 10_000)
        with pytest.raises(ferry.ChecksumError, match=name):
            ferry.verify(tmp_path)
        flip_bit(tmp_path / name, 10_000)
    (tmp_path / "other.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ferry.FormatError, match=r"other\.bin.*Git LFS"):
        ferry.verify(tmp_path)


def test_nothing_is_called_sound_unchecked(tmp_path, path):
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        ferry.verify(tmp_path)
    torch.save(STATE, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ferry.FormatError, match="can't be verified.*legacy"):  # noqa: RUF043
        ferry.verify(path)


def test_it_needs_neither_torch_nor_numpy(sound):
    torch.save(STATE, sound.with_name("model.pt"))
    code = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import tensorferry
        assert tensorferry.verify(sys.argv[1]).files == 2
        """
    child = run_python(code, sound.parent)
    assert (child.returncode, child.stderr) == (0, "")


def test_the_command_checks_every_path_and_gives_the_worst_status(tmp_path, sound):
    safetensors.torch.save_file(STATE, tmp_path / "-stock")
    result = run("verify", sound.name, "--", "-stock", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    ours, stock = result.stdout.splitlines()
    assert ours.startswith("sound.safetensors: OK: all checksums match (safetensors: 1 file, 2 it")
    assert stock.startswith("-stock: OK: no checksums")

    damaged = shutil.copy(sound, tmp_path / os.fsdecode(b"$(new\nline) \xff"))
    flip_bit(damaged, -1)
    assert_refused(run("verify", damaged), 1, r"$(new\nline)", "tensor 'b' is damaged")
    result = run("verify", tmp_path / "absent", sound)
    assert result.returncode == 1 and "absent: " in result.stderr and "OK" in result.stdout


def test_a_changed_byte_in_the_checksum_keys_name_is_reported(path):
    stored = (Path(__file__).parents[1] / "data/version_1.safetensors").read_bytes()
    path.write_bytes(stored)
    assert ferry.verify(path).checksummed == 4
    key = b"tensorferry.crc32"
    for offset in range(stored.index(key), stored.index(key) + len(key)):
        flip_bit(path, offset)
        assert_refused(run("verify", path), 1, "its checksum key", "has been changed")
        with pytest.raises(ferry.ChecksumError, match="its checksum key"):
            ferry.verify(path)
        flip_bit(path, offset)


def test_the_command_reports_misuse_and_lost_output(sound):
    assert_refused(run("verify"), 2, "PATH")
    assert_refused(run("verify", "--fast", sound), 2, "--fast")
    assert "Exit status" in run("verify", "--help").stdout
    with open("/dev/full", "w") as full:
        assert_refused(run("verify", sound, stdout=full), 1, "standard output")


def test_the_command_runs_nothing_from_the_folder_that_it_checks(tmp_path, sound):
    torch.save(STATE, tmp_path / "model.pt")
    for name in ("tensorferry.py", "runpy.py", "json.py", "python3"):
        (tmp_path / name).write_text("#!/bin/sh\nexit(9)")
        (tmp_path / name).chmod(0o755)
    assert run("verify", ".", cwd=tmp_path).returncode == 0

    (tmp_path / "bin").mkdir()
    alone = shutil.copy(PROGRAM, tmp_path / "bin")

    def run_alone(**variables):
        return subprocess.run(
            [alone, "verify", "."], cwd=tmp_path, env=variables, capture_output=True, text=True
        )

    assert_refused(run_alone(PATH=".::bin/.."), 2, "needs Python", "TENSORFERRY_PYTHON")
    assert_refused(run_alone(TENSORFERRY_PYTHON="/absent"), 2, "/absent")
    assert run_alone(PATH=f".:{os.path.dirname(sys.executable)}").returncode == 0
    assert run_alone(TENSORFERRY_PYTHON=sys.executable).returncode == 0
    (tmp_path / "bin" / "tensorferry.py").write_text("raise ImportError('not here')")
    broken = run_alone(TENSORFERRY_PYTHON=sys.executable, PYTHONPATH=str(tmp_path / "bin"))
    assert_refused(broken, 2, "needs the Python package", "not here")


def test_the_command_finds_its_python_from_inside_a_repaired_wheel(tmp_path):
    scripts = tmp_path / "lib" / "python3.11" / "site-packages" / "tensorferry.scripts"
    scripts.mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python3").write_text("#!/bin/sh\nexit 9")
    (tmp_path / "bin" / "python3").chmod(0o755)
    torch.save(STATE, tmp_path / "model.pt")
    for command in (["verify"], ["inspect"], ["convert", tmp_path / "source"]):
        arguments = [shutil.copy(PROGRAM, scripts), *command, tmp_path / "model.pt"]
        assert subprocess.run(arguments, env={}).returncode == 9
