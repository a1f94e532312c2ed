"""The fine-tuning example on the real distilgpt2, and the optimizer's benchmark."""

import pytest
from support import missing

from benchmarks.harness.tasks import WrongBytesError
from benchmarks.suites.optimizer import __main__ as benchmark
from examples import finetune_gpt2


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_distilgpt2_has_the_loss_curve_of_torch(tmp_path):
    # One short passage, so that 20 steps are quick and learn it.
    text = tmp_path / "text"
    text.write_text("The ferry leaves at dawn, with forty tensors and one sleepy captain aboard.")
    flags = ["--swap-dir", str(tmp_path), "--text", str(text), "--batch", "1", "--length", "12"]

    def losses(*more):
        return list(finetune_gpt2.train(finetune_gpt2.parse_arguments([*flags, *more])))

    try:
        expected = losses("--in-memory")
    except OSError as error:
        missing(f"distilgpt2: {error}")
    assert len(expected) == 20
    assert expected[-1] < expected[0] / 4
    assert losses() == pytest.approx(expected, abs=1e-3)


def test_the_benchmark_runs_and_checks_its_result(tmp_path, capsys, monkeypatch):
    flags = ["--dir", str(tmp_path), "--size", "8M", "--rounds", "1", "--peers"]
    assert benchmark.main(flags) == 0
    assert "| tensorferry" in capsys.readouterr().out
    monkeypatch.setattr(benchmark.AdamW, "step", lambda self: None)
    with pytest.raises(WrongBytesError):
        benchmark.main(flags)
    assert not list(tmp_path.iterdir())
