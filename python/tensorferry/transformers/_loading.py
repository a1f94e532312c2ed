"""Streaming a published model."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .._compat import transformers as compat
from .._disk.store import parse_memory_limit
from .._types import AnyPath
from ..torch._stream import attach, statistics
from . import _checks, _saving, _training
from ._lazy_models import open_model


def from_pretrained(
    name_or_folder: AnyPath,
    *,
    memory_limit: int | str,
    model_class: Any = AutoModelForCausalLM,
    device: str | torch.device = "cpu",
    swap_dir: AnyPath | None = None,
    **kwargs: Any,
) -> Any:
    """`model_class.from_pretrained`, but the weights stay in their files and are read as needed.

    `memory_limit`, `device` and `swap_dir` are as for `tensorferry.torch.stream`. The other
    arguments are transformers' own, apart from those that place or quantize weights.
    """
    _checks.check_options(kwargs)
    if memory_limit != "auto":
        parse_memory_limit(memory_limit)  # A slip in it shows before a long download.
    if compat.GROUPED_PRODUCT_NEEDS_MEMORY:
        kwargs.setdefault("experts_implementation", "eager")
    result = open_model(model_class, name_or_folder, kwargs, swap_dir)
    model = result[0] if kwargs.get("output_loading_info") else result
    attach(model, {}, memory_limit=memory_limit, device=device, swap_dir=swap_dir)
    if torch.accelerator.is_available() and model.device.index != 0 and statistics(model):
        # Or a pipeline would move it to the first GPU. With this, pipelines refuse a `device`.
        model.hf_device_map = {"": model.device}
    _saving.extend_save_pretrained()
    _training.extend_trainer_and_peft()
    return result
