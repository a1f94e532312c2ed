"""GPT-2's tensors: the published ones, or generated ones of the same shapes."""

import threading

import huggingface_hub
import safetensors.torch
import torch

MODEL = "openai-community/gpt2"
WEIGHTS = "model.safetensors"
PATIENCE_S = 10


class UnavailableError(Exception):
    """The weights are neither in the local cache nor within reach."""


def download() -> dict[str, torch.Tensor]:
    path = huggingface_hub.try_to_load_from_cache(MODEL, WEIGHTS)
    if not isinstance(path, str):
        _check_hub()
        try:
            path = huggingface_hub.hf_hub_download(MODEL, WEIGHTS)
        except Exception as error:  # its HTTP client's errors have no stable base class
            raise UnavailableError(_first_line(error)) from error
    # Cloning turns views of the mapped file into ordinary tensors.
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _check_hub() -> None:
    """Ask once, on our own clock: the hub's client retries, and its time-outs can be endless."""
    problems = [f"no answer in {PATIENCE_S} seconds"]

    def ask() -> None:
        try:
            url = huggingface_hub.hf_hub_url(MODEL, WEIGHTS)
            huggingface_hub.get_hf_file_metadata(url, timeout=PATIENCE_S)
            problems.clear()
        except Exception as error:
            problems[0] = _first_line(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_S)
    if problems:
        raise UnavailableError(problems[0])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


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
