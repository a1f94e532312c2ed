"""The checkpoint benchmark runs, and checks its results. Speeds are never asserted."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from support import require

from benchmarks.contenders import checkpoints as checkpoints_libraries
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.suites import streaming
from benchmarks.suites.checkpoints import __main__ as checkpoints
from benchmarks.suites.loads import __main__ as loads
from benchmarks.suites.switch import __main__ as switch
from tensorferry.torch import save_file


def run(tmp_path, *rows):
    options = ["--size", "2M", "--count", "20", "--rounds", "1", "--peers", "--rows"]
    checkpoints.main(["--dir", str(tmp_path), *options, *rows])


def test_each_kind_of_row_is_printed(tmp_path, capsys):
    run(tmp_path, "save-dcp", "small-load-torch", "warm-safetensors", "stall-torch", "memory-async")
    lines = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines()]
    found = {tuple(map(str.strip, line)) for line in lines}
    assert found >= {
        ("Save", "dcp"),
        ("Cold load, 20 small", "torch"),
        ("Warm load", "safetensors"),
        ("0.0021 GB", "async"),
    }
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("row", ["save-torch", "load-torch"])
def test_wrong_bytes_stop_the_run(tmp_path, monkeypatch, row):
    ours = checkpoints_libraries.OURS["torch"]

    def save_wrongly(state, path):
        ours.save({name: -tensor for name, tensor in state.items()}, path)

    wrong = dataclasses.replace(ours, save=save_wrongly)
    monkeypatch.setitem(checkpoints_libraries.OURS, "torch", wrong)
    with pytest.raises(WrongBytesError):
        run(tmp_path, row)


def test_each_kind_of_load_is_printed(tmp_path):
    options = ["--dir", tmp_path, "--size", "2M", "--rounds", "1"]
    command = [sys.executable, "-m", "benchmarks.suites.loads", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for work in (
        "`mmap=True`, warm",
        "MB read",
        "files of 64 KiB",
        "slices",
        "get_tensor",
        "CPU ms",
    ):
        assert work in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_wrong_load_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorferry.torch.load_file", lambda path, **options: {})
    with pytest.raises(WrongBytesError):
        loads.main(["--dir", str(tmp_path), "--size", "2M", "--rows", "mmap"])


@pytest.mark.slow
def test_each_kind_of_row_under_the_switch_is_printed(tmp_path, capsys, monkeypatch):
    require("transformers")
    monkeypatch.setenv("TENSORFERRY_DEEPSPEED", "0")  # That could not be undone.
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    options = ["--dir", str(tmp_path), "--size", "2M", "--states", "8M", "--rounds", "1", "--rows"]
    switch.main([*options, "load-*", "save-*", "start-up", "memory-trainer-adamw"])
    printed = capsys.readouterr().out
    for work in ("cold, our", "warm, a", "save_pre", "our AdamW", "Start-up", "Trainer, AdamW"):
        assert work in printed
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr("tensorferry.torch.save_file", lambda _, *rest: save_file({}, *rest))
    with pytest.raises(WrongBytesError):
        switch.main([*options, "save-pretrained"])


def test_the_memory_of_writing_and_converting_is_printed(tmp_path, capsys):
    streaming.main(["--dir", str(tmp_path), "--sizes", "2000000"])
    assert "| 0.002 GB" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
