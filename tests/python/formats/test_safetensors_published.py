"""Published models, downloaded from Hugging Face."""

import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors_support import assert_same
from saves import add_each
from support import missing, require

import tensorferry as ferry
import tensorferry.torch
from tensorferry.torch import load_file, load_model, safe_open, save_file

hub, transformers = require("huggingface_hub"), require("transformers")

TOKENS = torch.tensor([[5, 72, 900, 31, 1]])
LANGUAGE_MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
}
# From timm's names for ResNet's weights to those of transformers.
RESNET_NAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


def download(name, file):
    try:
        return Path(hub.hf_hub_download(name, file))
    except OSError as error:
        return missing(f"{name}: {error}")


def logits(folder, kind, inputs):
    model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    for tensor in model.parameters():  # Mapped weights' alignment changes how sums are rounded.
        tensor.data = tensor.data.clone()
    with torch.no_grad():
        return model.eval()(**inputs).logits


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_loads_bit_for_bit_and_saves_for_transformers(tmp_path, name):
    weights = download(name, "model.safetensors")
    shutil.copy(download(name, "config.json"), tmp_path)
    tensors = load_file(weights.parent)
    assert_same(tensors, safetensors.torch.load_file(weights))
    with safe_open(weights) as file:
        save_file(tensors, tmp_path / "model.safetensors", file.metadata())
    assert ferry.verify(tmp_path).checksummed == len(tensors)
    run = LANGUAGE_MODELS[name]
    assert torch.equal(logits(tmp_path, *run), logits(weights.parent, *run))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_resnet_does_too(tmp_path):
    def rename(name):
        for pattern, replacement in RESNET_NAMES:
            name = re.sub(pattern, replacement, name)
        return name

    weights = download("timm/resnet18.a1_in1k", "model.safetensors")
    assert_same(load_file(weights), safetensors.torch.load_file(weights))
    transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    ).save_pretrained(tmp_path)
    inputs = {"pixel_values": torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64)}
    results = []
    for library in (safetensors.torch, tensorferry.torch):
        tensors = {rename(name): tensor for name, tensor in library.load_file(weights).items()}
        library.save_file(tensors, tmp_path / "model.safetensors")
        results.append(logits(tmp_path, "ResNetForImageClassification", inputs))
    assert torch.equal(*results)


@pytest.mark.parametrize("save", [save_file, add_each])
def test_transformers_loads_our_shards_over_its_own(tmp_path, save):
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=64, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="30KB")
    for size in ("30K", "30K", "1G", "20K"):
        state = transformers.LlamaForCausalLM(config).state_dict()
        save(state, tmp_path, max_shard_size=size)
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state)
        assert ferry.verify(tmp_path).checksummed == ferry.verify(tmp_path).items == len(state)


def test_shards_from_transformers_load(tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=16)
    source, target = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    source.save_pretrained(tmp_path, max_shard_size="30KB")
    assert ferry.verify(tmp_path).files > 2
    assert load_model(target, tmp_path) == (set(), [])
    assert_same(target.state_dict(), source.state_dict())
