"""The benchmark of streamed models, on tiny ones."""

import copy
import math

import pytest
import torch

from benchmarks.contenders import models, same_kernels
from benchmarks.contenders.traffic import Traffic
from benchmarks.harness import generated_models
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.suites.models import __main__ as benchmark
from benchmarks.suites.models import lora, training
from tensorferry._native import default_engine

TINY = ["--size=2M", "--memory-limit=512K", "--rounds=1"]


@pytest.mark.parametrize("size", [4 * 10**9, 30 * 10**9])
def test_a_generated_llama_has_about_the_size_asked_for(size):
    shapes = generated_models.shapes(generated_models.llama(size))
    assert 2 * sum(math.prod(shape) for _, shape in shapes) == pytest.approx(size, rel=0.03)


def test_every_race_runs_and_cleans_up(tmp_path, capsys):
    benchmark.main([f"--dir={tmp_path}", *TINY, "--rows", *benchmark.RACES])
    output = capsys.readouterr().out
    for words in ("the limit", "accelerate", "64 tokens", "that fits", "Experts in 1/4"):
        assert words in output
    assert list(tmp_path.iterdir()) == []


def test_other_logits_fail_it(tmp_path, monkeypatch):
    def another_model(folder, load=models.resident):
        model = load(folder)
        model.lm_head.weight.data.neg_()
        return model

    monkeypatch.setattr(models, "resident", another_model)
    with pytest.raises(WrongBytesError):
        benchmark.main([f"--dir={tmp_path}", *TINY, "--rows", "fitting"])


@pytest.mark.parametrize("option", ["--floor", "--dtype=float32"])
def test_training_runs_beside_a_model_in_memory(tmp_path, capsys, option):
    training.main([f"--dir={tmp_path}", *TINY, option, "--same-kernels", "--peers", "memory"])
    assert "int8 state" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_the_floor_moves_the_bytes_that_it_stands_for(tmp_path):
    traffic = Traffic(tmp_path / "file", read=40 * MIB, written=24 * MIB)
    before = default_engine().stats()
    traffic.run()
    after = default_engine().stats()
    moved = [after[key] - before[key] for key in ("read_bytes", "written_bytes")]
    assert moved == [40 * MIB, 24 * MIB]


def test_a_peer_with_our_kernels_gets_torchs_gradients(monkeypatch):
    monkeypatch.setattr(same_kernels, "is_worth_widening", lambda weight: True)
    stock = torch.nn.Linear(48, 80, bias=False, dtype=torch.bfloat16)
    same_kernels.widen_backward(widened := copy.deepcopy(stock))
    inputs = torch.randn(2, 3, 48, dtype=torch.bfloat16, requires_grad=True)

    def gradients(layer):
        return torch.autograd.grad(layer(inputs).square().sum(), [inputs, layer.weight])

    torch.testing.assert_close(gradients(widened), gradients(stock), rtol=0.02, atol=0.02)


def test_lora_runs(tmp_path, capsys):
    lora.main([f"--dir={tmp_path}", *TINY])
    assert "Seconds a step" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []
