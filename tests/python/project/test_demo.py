"""The demo, on a small model of GPT-2's structure."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from benchmarks.contenders.limit import Limit
from examples import demo, generate, gpt2, hub

ROOT = Path(__file__).resolve().parents[3]
small_model = functools.partial(gpt2.generate, layers=2, width=100, vocabulary=5003, context=33)


@pytest.fixture
def run_demo(monkeypatch, tmp_path):
    monkeypatch.setattr(gpt2, "download", small_model)
    return lambda: demo.main(["--dir", str(tmp_path), "--rounds", "1"])


def test_reports_speed_and_cleans_up(run_demo, tmp_path, capsys):
    assert run_demo() == 0
    output = capsys.readouterr().out
    size = sum(tensor.nbytes for tensor in small_model().values())
    assert f"All {size:,} bytes came back identical" in output
    assert output.count("GB/s") == 4
    assert "Offline" not in output
    assert list(tmp_path.iterdir()) == []


def test_one_flipped_bit_fails_it(run_demo, monkeypatch, tmp_path, capsys):
    swap_in = demo.swap_in

    def damaging(engine, path, tensors):
        swap_in(engine, path, tensors)
        demo.raw(tensors["h.1.ln_2.bias"])[-1] ^= 1

    monkeypatch.setattr(demo, "swap_in", damaging)
    assert run_demo() == 1
    captured = capsys.readouterr()
    assert "h.1.ln_2.bias came back different" in captured.err
    assert "identical" not in captured.out
    assert list(tmp_path.iterdir()) == []


def test_a_read_that_does_nothing_fails_it(run_demo, monkeypatch):
    monkeypatch.setattr(demo, "swap_in", lambda *_: None)
    assert run_demo() == 1


def test_without_liburing_it_names_the_other_limit(run_demo, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo, "Limit", lambda: Limit(tmp_path / "absent.so"))
    assert run_demo() == 0
    assert "threads calling pread and pwrite" in capsys.readouterr().out


def test_without_direct_io_it_runs_without_a_limit(run_demo, monkeypatch, capsys):
    monkeypatch.setattr(demo.disk, "takes_direct_io", lambda _: False)
    assert run_demo() == 0
    assert capsys.readouterr().out.count("needs direct I/O") == 2


def test_a_cached_model_is_used_without_the_hub(monkeypatch, tmp_path):
    model = small_model()
    path = str(tmp_path / gpt2.WEIGHTS)
    safetensors.torch.save_file(model, path)
    monkeypatch.setattr(hub.huggingface_hub, "try_to_load_from_cache", lambda *_: path)
    torch.testing.assert_close(gpt2.download(), model, rtol=0, atol=0)


def test_a_silent_hub_gives_generated_tensors(tmp_path):
    script = """
from examples import demo, gpt2, hub
hub.PATIENCE_S = 0.2
gpt2.generate = lambda: "generated"
assert demo.load_model() == "generated"
"""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1000000",
            "no_proxy": "127.0.0.1",
        }
        output = subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env=environment, text=True
        )
    assert "Offline" in output


def test_generated_tensors_have_the_published_count_and_size():
    with torch.device("meta"):
        model = gpt2.generate()
    assert len(model) == 160
    assert sum(tensor.nbytes for tensor in model.values()) == 548_090_880


@pytest.fixture
def run_generate(monkeypatch, tmp_path):
    def offline(*_):
        raise hub.UnavailableError("no network")

    monkeypatch.setattr(hub, "download", offline)
    monkeypatch.setattr(generate, "SIZE", 1_000_000)
    monkeypatch.setattr(generate, "TOKENS", 3)
    return lambda: generate.main(["--dir", str(tmp_path), "--rounds", "1"])


def test_generating_reports_speed_and_memory_and_cleans_up(run_generate, tmp_path, capsys):
    assert run_generate() == 0
    output = capsys.readouterr().out
    for words in ("Offline", "All 3 tokens", "Tokens a second", "Peak memory", "% of"):
        assert words in output
    assert list(tmp_path.iterdir()) == []


def test_other_tokens_fail_it(run_generate, monkeypatch, capsys):
    def another_model(folder, load=generate.models.resident):
        model = load(folder)
        model.lm_head.weight.data.neg_()
        return model

    monkeypatch.setattr(generate.models, "resident", another_model)
    assert run_generate() == 1
    assert "not those of the model in memory" in capsys.readouterr().err
