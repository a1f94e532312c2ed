"""transformers' own loader, run over tensors that have not been read."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import AutoModelForCausalLM

from .._compat import transformers as compat
from .._disk.store import parse_memory_limit
from .._types import AnyPath
from ..torch._stream import attach, open_checkpoint, statistics
from ..torch._stream.lazy import LazyTensor
from . import _checks, _saving, _training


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
    with compat.replacing(
        choose_quantizer=_no_quantizer,
        find_rank_files=_no_rank_files,
        load_weights=partial(_load_lazily, kwargs | {"swap_dir": swap_dir}),
        initialize=_initialize_the_rest,
    ):
        result = model_class.from_pretrained(os.fsdecode(name_or_folder), **kwargs)
    model = result[0] if kwargs.get("output_loading_info") else result
    attach(model, {}, memory_limit=memory_limit, device=device, swap_dir=swap_dir)
    if torch.accelerator.is_available() and model.device.index != 0 and statistics(model):
        # Or a pipeline would move it to the first GPU. With this, pipelines refuse a `device`.
        model.hf_device_map = {"": model.device}
    _saving.extend_save_pretrained()
    _training.extend_trainer_and_peft()
    return result


def _no_quantizer(choose: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    _checks.check_config(config)
    return choose(config, *args, **kwargs)


def _no_rank_files(_: Any, folder: AnyPath, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{folder!s} is a distributed checkpoint, which can't be streamed; "
        "`tensorferry convert` makes safetensors of it"
    )


def _load_lazily(
    options: dict[str, Any],
    load: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """transformers renames, casts and fuses the tensors, which only note what is done to them."""
    if "expected_keys" in kwargs:  # An adapter's weights, which stay in memory.
        return load(model, state_dict, checkpoint_files, *args, **kwargs)
    tensors = {}
    for file in checkpoint_files:
        tensors.update(open_checkpoint(file))
    _checks.check_dtypes(model, tensors)
    report, offloaded = load(model, tensors, checkpoint_files, *args, **kwargs)
    compat.fill_tie_sources(model, report)
    _checks.check_report(model, report, options)
    return report, offloaded


def _initialize_the_rest(initialize: Any, *args: Any, **kwargs: Any) -> Any:
    """Such as rotary tables. Some models also fill a weight that is computed from loaded ones."""
    with compat.Sparing(LazyTensor):
        return initialize(*args, **kwargs)
