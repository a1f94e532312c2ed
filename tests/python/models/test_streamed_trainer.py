"""Trainer and PEFT on a streamed model, beside the same on one in memory."""

import functools
from pathlib import Path

import pytest
import tiny_models
import torch
from support import require
from tiny_models import TOKENS, assert_same_weights, is_streamed, transformers

from tensorferry.optim import AdamW
from tensorferry.transformers import from_pretrained

EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 67).view(8, 8)]


def loaded(folder, **options):
    """Streamed if there are options. No weight is multiplied in pieces."""
    if not (folder / "model").exists():
        tiny_models.make("llama").save_pretrained(folder / "model")
    if options:
        return from_pretrained(folder / "model", memory_limit="500K", **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def train(model, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=True,
        use_cpu=True,
        report_to="none",
    )
    optimizer = AdamW(model.parameters(), swap_dir=folder.parent)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=EXAMPLES, optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume)
    return model


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_trainer_resumes_to_the_same_bits_with_nothing_mapped(tmp_path, shard_size):
    require("accelerate")
    model = loaded(tmp_path, swap_dir=tmp_path)
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=shard_size)
    train(model, tmp_path / "first")
    assert_same_weights(model, train(loaded(tmp_path), tmp_path / "resident"))

    checkpoint, maps = tmp_path / "first/checkpoint-1", []
    resumed = loaded(tmp_path, swap_dir=tmp_path)
    resumed.register_load_state_dict_post_hook(
        lambda *_: maps.append(Path("/proc/self/maps").read_text())
    )
    train(resumed, tmp_path / "second", str(checkpoint))
    assert is_streamed(resumed)
    assert_same_weights(resumed, model)
    assert len(maps) == len(list(checkpoint.glob("model*.safetensors")))
    assert not any(str(checkpoint) in each for each in maps)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:changing weights")
@pytest.mark.parametrize("has_swap", [False, True])
def test_an_adapter_with_a_whole_layer_is_saved_and_merged(tmp_path, has_swap):
    peft = require("peft")
    results = []
    for name, options in ("ours", {"swap_dir": tmp_path if has_swap else None}), ("theirs", {}):
        base = loaded(tmp_path, **options)
        assert is_streamed(base) == bool(options)
        torch.manual_seed(0)
        config = peft.LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.save_pretrained(tmp_path / name)
        model.merge_and_unload().save_pretrained(tmp_path / f"{name}-merged")
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-merged")
        results.append((peft.load_peft_weights(tmp_path / name), merged.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
