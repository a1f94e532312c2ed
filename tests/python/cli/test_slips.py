"""Paths and indexes that people get slightly wrong: nothing is lost, and the message says why."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from cli_support import assert_refused, run
from safetensors_support import assert_same

import tensorferry as ferry
import tensorferry.torch as ft

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = {"a": torch.ones(2), "b": torch.zeros(3)}
INDEX = Path("model/model.safetensors.index.json")


@pytest.fixture(autouse=True)
def beside_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(STATE, "a.pt")


def test_convert_does_not_replace_a_file_of_another_format():
    torch.save(STATE, "b.pt")
    torch.save(STATE, "legacy.pt", _use_new_zipfile_serialization=False)
    np.save("array.npy", np.ones(1))
    for name, what in {"b.pt": "zip", "legacy.pt": "pickle", "array.npy": "NumPy"}.items():
        before = Path(name).read_bytes()
        assert_refused(run("convert", "a.pt", name), 1, name, what, "another destination")
        assert Path(name).read_bytes() == before


@pytest.mark.parametrize("old", [b"", safetensors.torch.save(STATE)[:20]], ids=["empty", "cut off"])
def test_convert_replaces_what_is_left_of_an_earlier_result(old):
    Path("out").write_bytes(old)
    assert run("convert", "a.pt", "out").returncode == 0
    assert_same(safetensors.torch.load_file("out"), STATE)


def test_convert_writes_no_tensors_under_an_indexs_name():
    os.mkdir("model")
    assert_refused(run("convert", "a.pt", INDEX), 1, "shard index", "folder")
    assert not INDEX.exists()


@pytest.mark.parametrize("flags", [[], ["--skip-unsupported"]])
def test_a_whole_module_does_not_become_an_empty_checkpoint(flags):
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    ft.save_file(STATE, "out")
    result = run("convert", "module.pt", "out", *flags)
    assert result.returncode == 1
    assert "state_dict()" in result.stderr and "--skip-unsupported" not in result.stderr
    assert_same(ft.load_file("out"), STATE)


def test_a_folder_that_is_named_like_a_file_is_made_with_a_warning():
    with pytest.warns(UserWarning, match="becomes a folder") as caught:
        ft.save_file(STATE, "one.safetensors", max_shard_size="1G")
        ft.TensorWriter("two.safetensors", max_shard_size="1G").close()
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert_same(ft.load_file("one.safetensors"), STATE)
    flags = ["a.pt", INDEX, "--max-shard-size=1G"]
    assert "becomes a folder" in run("convert", *flags).stderr
    assert "becomes a folder" not in run("convert", *flags).stderr


@pytest.mark.parametrize("part", [".metadata", "__0_0.distcp"])
def test_a_part_of_a_distributed_checkpoint_is_not_called_damaged(part):
    dcp.save(STATE, checkpoint_id="step")
    for command, *rest in (["verify"], ["inspect"], ["convert", "out"]):
        assert_refused(run(command, f"step/{part}", *rest), 1, "name its folder")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_slip_in_an_index_is_reported_by_its_line(encoding, newline):
    ft.save_file({"two\nlines": torch.ones(1)} | STATE, "model", max_shard_size=1)
    text = INDEX.read_text().replace('"b":', '"b"')
    INDEX.write_text(text, encoding, newline=newline)
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    with pytest.raises(ferry.FormatError, match=rf"\(line {expected.value.lineno}\)"):
        ft.load_file("model")


def test_an_index_that_outlived_its_shards_is_explained():
    ft.save_file(STATE, "model", max_shard_size=1)
    for shard in Path("model").glob("*.safetensors"):
        shard.unlink()
    assert run("verify", "model").stderr.endswith("names a missing shard\n")
    safetensors.torch.save_file(STATE, "model/model.safetensors")
    assert_refused(run("verify", "model"), 1, "missing shard", "delete the index")
    assert_same(ft.load_file("model"), STATE)
