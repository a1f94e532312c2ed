"""What can't be streamed is refused, before transformers makes up or reads any weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat import transformers as compat

_MOST_NAMED = 10
# Published checkpoints go without these: batch norm's count, and the mask of wav2vec2 and its kin.
_ONLY_FOR_TRAINING = {"num_batches_tracked", "masked_spec_embed"}
_REFUSED_OPTIONS = {
    "memory_limit and device say where the weights go": (
        *("device_map", "max_memory", "offload_folder", "offload_buffers"),
    ),
    "a streamed model is not split among processes": (
        *("distributed_config", "device_mesh", "tp_plan", "tp_size"),
    ),
    "quantized weights can't be streamed": (
        *("quantization_config", "gguf_file", "load_in_4bit", "load_in_8bit"),
    ),
    "every weight comes from the checkpoint": ("state_dict", "ignore_mismatched_sizes"),
}


def check_options(options: Mapping[str, Any]) -> None:
    for reason, names in _REFUSED_OPTIONS.items():
        for name in names:
            if options.get(name) is not None and options[name] is not False:
                raise TypeError(f"from_pretrained() does not take {name}: {reason}")


def check_config(config: Any) -> None:
    for each in (config, config.get_text_config(decoder=True)):
        if settings := getattr(each, "quantization_config", None):
            settings = settings if isinstance(settings, dict) else settings.to_dict()
            method = settings.get("quant_method") or settings
            raise ValueError(
                f"the model is quantized with {getattr(method, 'value', method)}, which can't be "
                "streamed; use its unquantized checkpoint"
            )


def check_dtypes(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Without a word in the configuration, transformers would cast codes and drop their scales."""
    known = {each.dtype for each in model.state_dict().values()}
    quantized = [
        f"{name} ({tensor.dtype})"
        for name, tensor in tensors.items()
        if tensor.dtype not in known and _holds_codes(name, tensor.dtype)
    ]
    if quantized:
        raise ValueError(f"quantized weights can't be streamed: {_listed(quantized)}")


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return dtype.itemsize == 1
    return dtype == torch.int8 or name.endswith("weight")  # Old checkpoints hold masks as uint8.


def check_report(model: Any, report: Any) -> None:
    faults = {
        "Missing": [
            name
            for name in compat.missing_weights(model, report) - report.conversion_errors.keys()
            if name.rpartition(".")[2] not in _ONLY_FOR_TRAINING
        ],
        "Of the wrong shape": [
            f"{name} is {tuple(found)}, not {tuple(wanted)}"
            for name, found, wanted in report.mismatched_keys
        ],
        "Not made from their parts": [
            f"{name} ({trace.splitlines()[-2:][0]})"
            for name, trace in report.conversion_errors.items()
        ],
    }
    if lines := [f"{kind}: {_listed(names)}" for kind, names in faults.items() if names]:
        heading = f"the weights in {model.name_or_path} don't fit {type(model).__name__}"
        raise RuntimeError("\n".join([heading, *lines]))


def _listed(items: Iterable[str]) -> str:
    ordered = sorted(items)
    rest = len(ordered) - _MOST_NAMED
    return "; ".join(ordered[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")
