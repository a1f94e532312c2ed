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
from tensorferry.transformers._lazy_models import open_state

EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 67).view(8, 8)]


def loaded(folder, kind="llama", **options):
    """Streamed if there are options. No weight is multiplied in pieces."""
    if not (folder / "model").exists():
        tiny_models.make(kind).save_pretrained(folder / "model")
    if options:
        return from_pretrained(folder / "model", memory_limit="500K", **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def train(model, folder, resume=None, best=None):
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
    if best:
        trainer.state.best_model_checkpoint = best
        trainer._load_best_model()
    return model


@pytest.mark.parametrize("kind", ["llama", "mixtral"])  # Whose experts are saved unfused.
@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_trainer_resumes_to_the_same_bits_with_nothing_mapped(tmp_path, shard_size, kind):
    require("accelerate")
    model = loaded(tmp_path, kind, swap_dir=tmp_path)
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
    assert len(maps) == 1 and str(checkpoint) not in maps[0]

    train(resumed, tmp_path / "third", best=str(checkpoint))
    assert_same_weights(resumed, type(model).from_pretrained(checkpoint))


@pytest.mark.parametrize("kind", tiny_models.ARCHITECTURES)
def test_what_save_pretrained_wrote_is_read_by_the_models_own_names(tmp_path, kind):
    tiny_models.make(kind).save_pretrained(tmp_path / "model")
    options = {"model_class": tiny_models.class_of(kind), "swap_dir": tmp_path}
    model = from_pretrained(tmp_path / "model", memory_limit="2M", **options)
    model.added = torch.nn.Linear(3, 3)
    model.save_pretrained(tmp_path / "saved")
    expected = tiny_models.tensors_of(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.load_state_dict(open_state(model, tmp_path / "saved"), strict=False)
    torch.testing.assert_close(tiny_models.tensors_of(model), expected, rtol=0, atol=0)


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


def test_accelerate_saves_and_resumes_from_disk_to_disk(tmp_path):
    accelerator = require("accelerate").Accelerator(cpu=True)
    model = loaded(tmp_path, swap_dir=tmp_path)
    model, optimizer = accelerator.prepare(model, AdamW(model.parameters(), swap_dir=tmp_path))

    def step():
        accelerator.backward(loss := model(TOKENS, labels=TOKENS).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    accelerator.save_state(tmp_path / "state")
    losses, maps = [step(), step()], []
    model.register_load_state_dict_post_hook(
        lambda *_: maps.append(Path("/proc/self/maps").read_text())
    )
    accelerator.load_state(tmp_path / "state")
    assert [step(), step()] == losses
    assert str(tmp_path / "state") not in maps[0]

    for name, options in ("safe", {"max_shard_size": "200KB"}), ("zip", {"safe_serialization": 0}):
        accelerator.save_model(model, tmp_path / name, **options)
        model.config.save_pretrained(tmp_path / name)
        assert_same_weights(model, type(model).from_pretrained(tmp_path / name))


def test_accelerate_saves_over_the_zip_that_the_model_streams_from(tmp_path):
    resident = loaded(tmp_path)
    resident.config.save_pretrained(folder := tmp_path / "zip")
    torch.save(resident.state_dict(), folder / "pytorch_model.bin")
    model = from_pretrained(folder, memory_limit="500K")
    require("accelerate").Accelerator(cpu=True).save_model(model, folder, safe_serialization=False)
    assert_same_weights(model, resident)
    assert_same_weights(type(model).from_pretrained(folder), resident)


class Renamed(transformers.LlamaForCausalLM):
    pass


@pytest.mark.parametrize("saved_as", [None, ["LlamaForCausalLM"], ["FSDPLLaMAForCausalLM"]])
def test_a_lost_head_is_not_made_up_for_another_name_of_the_same_task(tmp_path, saved_as):
    resident = tiny_models.make("llama", tie_word_embeddings=False)
    state = {name: each for name, each in resident.state_dict().items() if "lm_head" not in name}
    resident.save_pretrained(tmp_path, state_dict=state)
    resident.config.architectures = saved_as
    resident.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"Missing: lm_head\.weight"):
        from_pretrained(tmp_path, memory_limit="500K", model_class=Renamed, swap_dir=tmp_path)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_new_head_is_trained_as_in_memory_and_may_be_replaced(tmp_path, family):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "vocab_size": 500,
    }
    config = transformers.AutoConfig.for_model(family, **sizes, num_hidden_layers=2, pad_token_id=0)
    task = transformers.AutoModelForMaskedLM if family == "bert" else None
    (task or transformers.AutoModelForCausalLM).from_config(config).save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    ours = functools.partial(from_pretrained, memory_limit="400K", model_class=kind)
    with pytest.raises(RuntimeError, match=r"pass swap_dir or num_labels\nMissing: .*weight"):
        ours(tmp_path)

    models = []
    for load in functools.partial(ours, swap_dir=tmp_path), kind.from_pretrained:
        torch.manual_seed(0)
        models.append(model := load(tmp_path, num_labels=3))
        optimizer = AdamW(model.parameters(), swap_dir=tmp_path)
        for _ in range(2):
            model(TOKENS, labels=torch.tensor([2] * len(TOKENS))).loss.backward()
            optimizer.step()
    assert is_streamed(models[0])
    assert_same_weights(*models)

    models[0].save_pretrained(tuned := tmp_path / "tuned")
    with pytest.raises(RuntimeError, match="Of the wrong shape"):
        ours(tuned, num_labels=5)
    resized = ours(tuned, num_labels=5, ignore_mismatched_sizes=True)
    assert resized(TOKENS).logits.isfinite().sum() == 5 * len(TOKENS)
    assert_same_weights(resized.base_model, models[1].base_model)
    with pytest.raises(RuntimeError, match=r"Of the wrong shape: .*embed"):
        ours(tuned, vocab_size=600, ignore_mismatched_sizes=True)
