"""GPT-2's tensors: the published ones, or generated ones of the same shapes."""

import safetensors.torch
import torch

from examples import hub

MODEL = "openai-community/gpt2"
WEIGHTS = "model.safetensors"


def download() -> dict[str, torch.Tensor]:
    path = hub.download(MODEL, WEIGHTS)
    # Cloning turns views of the mapped file into ordinary tensors.
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def generate(
    *, layers: int = 12, width: int = 768, vocabulary: int = 50257, context: int = 1024
) -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (vocabulary, width),
        "wpe.weight": (context, width),
        "ln_f.weight": (width,),
        "ln_f.bias": (width,),
    }
    weights = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for layer in range(layers):
        shapes[f"h.{layer}.attn.bias"] = (1, 1, context, context)
        for name, shape in weights.items():
            shapes[f"h.{layer}.{name}.weight"] = shape
            shapes[f"h.{layer}.{name}.bias"] = shape[-1:]
    return {name: torch.randn(shape) for name, shape in shapes.items()}
