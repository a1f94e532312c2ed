"""Published models, each in a quarter of its size, beside the same model in memory."""

import pytest
import torch
from support import missing, require
from tiny_models import assert_same_outputs, is_streamed, quarter_of, transformers

from tensorferry.torch import stream
from tensorferry.transformers import from_pretrained

hub = require("huggingface_hub")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name, file="model.safetensors"):
    try:
        return hub.hf_hub_download(name, file)
    except OSError as error:
        return missing(f"{name}: {error}")


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM", {"revision": "main"}),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {}),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", {}),
    ],
)
def test_by_name(name, kind, options):
    download(name)
    kind = getattr(transformers, kind)
    resident = kind.from_pretrained(name, **options)
    model = from_pretrained(name, memory_limit=quarter_of(resident), model_class=kind, **options)
    assert is_streamed(model)
    assert_same_outputs(model, resident, tolerance=1e-3)


@pytest.fixture(scope="module")
def chat_model():
    """Some mirrors of the hub have only the older models."""
    try:
        hub.hf_hub_download(SMOL, "model.safetensors")
    except OSError:
        download(older := "distilbert/distilgpt2")
        return older
    return SMOL


def test_a_chat_model_in_float32(chat_model):
    test_by_name(chat_model, "AutoModelForCausalLM", {"dtype": torch.float32})


def test_a_pipeline_in_the_published_dtype(chat_model):
    resident = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    model = from_pretrained(chat_model, memory_limit=quarter_of(resident))
    assert is_streamed(model)
    ours, theirs = (
        transformers.pipeline("text-generation", each, tokenizer=chat_model)(
            "The capital of France is", max_new_tokens=4, do_sample=False
        )
        for each in (model, resident)
    )
    assert ours == theirs
    assert ours[0]["generated_text"].removeprefix("The capital of France is")


def test_resnet_through_plain_stream():
    name = "microsoft/resnet-50"
    weights = download(name)
    resident = transformers.ResNetForImageClassification.from_pretrained(name)
    with torch.device("meta"):
        empty = transformers.ResNetForImageClassification(resident.config).eval()
    model = stream(empty, weights, memory_limit=quarter_of(resident))
    assert is_streamed(model)
    assert_same_outputs(model, resident, tolerance=1e-3)
