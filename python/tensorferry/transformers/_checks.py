"""What can't be streamed is refused, before transformers makes up or reads any weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat import transformers as compat

_MOST_NAMED = 10
# Published checkpoints go without these: batch norm's count, and the mask of wav2vec2 and its kin.
_ONLY_FOR_TRAINING = {"num_batches_tracked", "masked_spec_embed"}
_TASK = re.compile(r"For[A-Z]\w*|LMHeadModel")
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
    "the weights come from the checkpoint": ("state_dict",),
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


def _is_in_head(model: Any, name: str) -> bool:
    """A checkpoint for masked words has no pooler, though that is part of the base model."""
    base = f"{model.base_model_prefix}."
    is_outside = model.base_model is not model and not name.startswith(base)
    return is_outside or name.startswith(f"{base}pooler.")


def _tasks(class_names: Iterable[str]) -> set[str]:
    """A subclass, or a class that was renamed, has the same head."""
    return {found[0] if (found := _TASK.search(name)) else name for name in class_names}


def check_report(model: Any, report: Any, options: Mapping[str, Any]) -> None:
    """A head may be new, if the options show that it is to be trained."""
    saved_as = model.config.architectures or ()
    signs = ["swap_dir", "num_labels"] if saved_as else ["num_labels"]
    is_for_training = any(options.get(name) is not None for name in (*signs, "id2label"))
    is_new_task = _tasks(saved_as).isdisjoint(_tasks(c.__name__ for c in type(model).__mro__))
    may_lack, may_differ = is_for_training and is_new_task, options.get("ignore_mismatched_sizes")
    faults = {
        "Missing": [
            name
            for name in compat.missing_weights(model, report) - report.conversion_errors.keys()
            if name.rpartition(".")[2] not in _ONLY_FOR_TRAINING
            and not (may_lack and _is_in_head(model, name))
        ],
        "Of the wrong shape": [
            f"{name} is {tuple(found)}, not {tuple(wanted)}"
            for name, found, wanted in report.mismatched_keys
            if not (may_differ and _is_in_head(model, name))
        ],
        "Not made from their parts": [
            f"{name} ({trace.splitlines()[-2:][0]})"
            for name, trace in report.conversion_errors.items()
        ],
    }
    if lines := [f"{kind}: {_listed(names)}" for kind, names in faults.items() if names]:
        heading = f"the weights in {model.name_or_path} don't fit {type(model).__name__}"
        if is_new_task and any(_is_in_head(model, name) for name in faults["Missing"]):
            heading += f"; to train a new head, pass {' or '.join(signs)}"
        raise RuntimeError("\n".join([heading, *lines]))


def _listed(items: Iterable[str]) -> str:
    ordered = sorted(items)
    rest = len(ordered) - _MOST_NAMED
    return "; ".join(ordered[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")
