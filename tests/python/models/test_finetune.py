"""Fine-tuning all of a streamed model, in a plain loop, beside the same in memory."""

import pytest
import tiny_models
import torch
from tiny_models import TOKENS, is_streamed, quarter_of, tensors_of, transformers

from tensorferry.optim import AdamW, offload
from tensorferry.optim._adamw.prefetch import Prefetch
from tensorferry.transformers import from_pretrained


def saved_llama(folder, dtype=torch.float32):
    """Its embeddings are tied."""
    tiny_models.make("llama").to(dtype).save_pretrained(folder / "model")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def streamed(folder, resident, name="model"):
    model = from_pretrained(folder / name, memory_limit=quarter_of(resident), swap_dir=folder)
    assert is_streamed(model)
    return model


def groups(model):
    model.model.norm.weight.requires_grad_(False)
    params = list(model.parameters())
    return [
        {"params": [each for each in params if each.dim() > 1]},
        {"params": [each for each in params if each.dim() == 1], "weight_decay": 0, "lr": 3e-3},
    ]


def train(model, optimizer, steps, scaler=None, tokens=TOKENS):
    """With two batches a step. Gives the norms, each of which was clipped."""
    scaler, norms = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for step in steps:
        for batch in tokens + 2 * step, tokens + 2 * step + 1:
            scaler.scale(model(batch, labels=batch).loss).backward()
        scaler.unscale_(optimizer)
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert min(norms) > 0.5
    return norms


def assert_near(model, resident):
    torch.testing.assert_close(tensors_of(model), tensors_of(resident), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["ours", "scaled", "offloaded"])
def test_the_weights_are_those_of_torch_in_memory(tmp_path, kind):
    resident = saved_llama(tmp_path)
    source = (tmp_path / "model/model.safetensors").read_bytes()
    model, options = streamed(tmp_path, resident), {"lr": 1e-3, "eps": 1e-6}
    if kind == "offloaded":
        optimizer = offload(torch.optim.AdamW(groups(model), **options), tmp_path)
    else:
        optimizer = AdamW(groups(model), **options, swap_dir=tmp_path)
    norms = train(model, optimizer, range(3), torch.amp.GradScaler("cpu", enabled=kind == "scaled"))
    expected = train(resident, torch.optim.AdamW(groups(resident), **options), range(3))
    assert norms == pytest.approx(expected, rel=1e-4)

    model.save_pretrained(tmp_path / "tuned")
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), resident)
    assert (tmp_path / "model/model.safetensors").read_bytes() == source


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_resumed_run_has_the_same_bits(tmp_path, state_dtype):
    def start(name):
        model = streamed(tmp_path, resident, name)
        return model, AdamW(model.parameters(), swap_dir=tmp_path, state_dtype=state_dtype)

    resident = saved_llama(tmp_path, torch.bfloat16)
    model, optimizer = start("model")
    train(model, optimizer, range(2))
    model.save_pretrained(tmp_path / "tuned")
    optimizer.save_state(tmp_path / "state")
    resumed, other = start("tuned")
    other.load_state(tmp_path / "state")

    assert train(resumed, other, [2, 3]) == train(model, optimizer, [2, 3])
    tiny_models.assert_same_weights(resumed, model)
    torch.testing.assert_close(
        *(each.state_dict()["state"] for each in (other, optimizer)), rtol=0, atol=0
    )


def test_after_a_failed_step_nothing_works_until_a_checkpoint_is_loaded(tmp_path, monkeypatch):
    resident = saved_llama(tmp_path)
    model = streamed(tmp_path, resident)
    optimizer, commits = AdamW(model.parameters(), eps=1e-6, swap_dir=tmp_path), iter(range(100))
    optimizer.save_state(tmp_path / "state")

    def commit(self, *arguments, real=Prefetch.commit):
        if next(commits) == 10:
            raise KeyboardInterrupt
        real(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Prefetch, "commit", commit)
        train(model, optimizer, [0])
    for call in (
        lambda: model(TOKENS),
        lambda: model.save_pretrained(tmp_path / "tuned"),
        lambda: optimizer.save_state(tmp_path / "state"),
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match=r"half updated.*KeyboardInterrupt"):
            call()
    assert not list(tmp_path.glob("tuned/*.safetensors"))

    optimizer.load_state(tmp_path / "state")
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="half updated"):
        model(TOKENS)
    model.load_state_dict(resident.state_dict())
    train(model, optimizer, [0])
    train(resident, torch.optim.AdamW(resident.parameters(), eps=1e-6), [0])
    assert_near(model, resident)
