"""Tiny models of transformers with generated weights, and comparing streamed ones with them."""

import torch
from support import require

from tensorferry.torch import DiskTensor

transformers = require("transformers")

TOKENS = torch.tensor([[5, 72, 90, 31, 7]])
_LAYERS = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_MIXTURE = _DECODER | {"num_experts_per_tok": 2}
_SOUND = {"conv_dim": [16, 16], "conv_stride": [4, 4], "conv_kernel": [8, 4]}
_CAUSAL = "AutoModelForCausalLM"

# By model type: the class, and the configuration. Each is mapped in a way of its own.
ARCHITECTURES = {
    "llama": (_CAUSAL, _DECODER | {"tie_word_embeddings": True}),
    "qwen3_moe": (_CAUSAL, _MIXTURE | {"num_experts": 12, "moe_intermediate_size": 32}),
    "mixtral": (_CAUSAL, _MIXTURE | {"num_local_experts": 4}),
    "gpt_oss": (_CAUSAL, _MIXTURE | {"num_local_experts": 4}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        _TEXT | {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 4, "decoder_start_token_id": 0},
    ),
    "nomic_bert": ("AutoModelForMaskedLM", _TEXT | {"intermediate_size": 96, "head_dim": 16}),
    "vit": (
        "AutoModelForImageClassification",
        _LAYERS | {"patch_size": 16, "intermediate_size": 512},
    ),
    "wav2vec2": (
        "AutoModelForCTC",
        _TEXT | _SOUND | {"intermediate_size": 96, "num_conv_pos_embeddings": 16},
    ),
}


def class_of(kind):
    return getattr(transformers, ARCHITECTURES[kind][0])


def make(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind][1] | changes)
    model = class_of(kind).from_config(config)
    with torch.no_grad():  # So that no bias or norm has the value that a new one would get.
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def inputs_for(model):
    seed = torch.Generator().manual_seed(0)
    shape = {"pixel_values": (1, 3, 224, 224), "input_values": (1, 400)}.get(model.main_input_name)
    if shape:
        return {model.main_input_name: torch.randn(shape, generator=seed)}
    if model.config.is_encoder_decoder:
        return {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    return {"input_ids": TOKENS}


def quarter_of(model):
    return sum(each.nbytes for each in model.parameters()) // 4


def tensors_of(model):
    """Tied ones once, and buffers that no checkpoint holds too."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {n: torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()) for n, t in named}


def is_streamed(model):
    return any(isinstance(each, DiskTensor) for each in model.parameters())


def assert_same_weights(model, resident):
    torch.testing.assert_close(tensors_of(model), tensors_of(resident), rtol=0, atol=0)


@torch.no_grad()
def assert_same_outputs(model, resident, tolerance=1e-4):
    """Weights' alignment changes how sums are rounded. The second pass is read ahead."""
    inputs = inputs_for(resident)
    expected = resident(**inputs).logits
    for _ in range(2):
        torch.testing.assert_close(model(**inputs).logits, expected, rtol=tolerance, atol=tolerance)
    if resident.can_generate():
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
        assert torch.equal(model.generate(TOKENS, **options), resident.generate(TOKENS, **options))
