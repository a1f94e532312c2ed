"""Language models of any size with generated weights, written as a hub would hold them."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tensorferry.torch import TensorWriter

DTYPE = torch.bfloat16
Shapes = Iterator[tuple[str, tuple[int, ...]]]


def _width(size: int, *, at_4_gb: int) -> int:
    """Models grow about as much in width as in depth."""
    return 64 * max(1, round(at_4_gb / 64 * math.cbrt(size / 4e9)))


def _common(width: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": width // 32,
        "vocab_size": min(32000, 16 * width),
        "tie_word_embeddings": False,
        "dtype": DTYPE,
    }


def llama(size: int) -> Any:
    """The configuration of a Llama of about this many bytes."""
    width = _width(size, at_4_gb=3072)
    config = transformers.LlamaConfig(**_common(width), intermediate_size=width * 8 // 3 // 32 * 32)
    return _deepened(config, size)


def qwen3_moe(size: int) -> Any:
    """The same for a mixture of 64 experts, of which a token takes 4."""
    width = _width(size, at_4_gb=1280)
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": width // 2}
    return _deepened(transformers.Qwen3MoeConfig(**_common(width), **experts), size)


def _deepened(config: Any, size: int) -> Any:
    sizes = []
    for layers in (1, 2):
        config.num_hidden_layers = layers
        sizes.append(sum(math.prod(shape) for _, shape in shapes(config)) * DTYPE.itemsize)
    config.num_hidden_layers = max(2, 1 + round((size - sizes[0]) / (sizes[1] - sizes[0])))
    return config


def shapes(config: Any) -> Shapes:
    """Of the checkpoint's tensors. Experts, which transformers fuses, are published apart."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        prefix, is_expert, last = name.partition(".experts.")
        if not is_expert:
            yield name, tuple(tensor.shape)
            continue
        count, rows, columns = tensor.shape
        parts = last.split("_")[:-1]
        for expert in range(count):
            for part in parts:
                yield f"{prefix}.experts.{expert}.{part}_proj.weight", (rows // len(parts), columns)


def write(config: Any, folder: Path) -> int:
    """Return the size of the weights. Each is its own stretch of one run of noise."""
    tensors = dict(shapes(config))
    slack = 1 << 20
    noise = torch.empty(max(map(math.prod, tensors.values())) + slack, dtype=DTYPE)
    noise.normal_(std=config.hidden_size**-0.5, generator=torch.Generator().manual_seed(0))
    starts = random.Random(0).sample(range(slack), len(tensors))
    config.save_pretrained(folder)
    with TensorWriter(folder, {"format": "pt"}, max_shard_size="5G") as out:
        for (name, shape), start in zip(tensors.items(), starts, strict=True):
            values = noise[start : start + math.prod(shape)].view(shape)
            out.add(name, values + 1 if "norm" in name else values)
    return sum(map(math.prod, tensors.values())) * DTYPE.itemsize
