"""transformers' own loader, run over tensors that have not been read."""

from __future__ import annotations

import copy
import os
from functools import partial, reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat import transformers as compat
from .._types import AnyPath
from ..torch._stream import open_checkpoint
from ..torch._stream.lazy import LazyTensor
from . import _checks


def open_model(
    model_class: Any, name_or_folder: AnyPath, options: dict[str, Any], swap_dir: object = None
) -> Any:
    """What its from_pretrained gives, with LazyTensors for the checkpoint's weights."""
    with compat.replacing(
        choose_quantizer=_no_quantizer,
        find_rank_files=_no_rank_files,
        load_weights=partial(_load_lazily, options | {"swap_dir": swap_dir}),
        initialize=_initialize_the_rest,
    ):
        return model_class.from_pretrained(os.fsdecode(name_or_folder), **options)


def open_state(model: Any, folder: AnyPath) -> dict[str, Tensor]:
    """Undoes save_pretrained, which writes the published names and layouts, not the model's."""
    tensors, state = open_checkpoint(folder), model.state_dict()
    if tensors.keys() <= state.keys() and not compat.has_converted_weights(model):
        return tensors
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
    options = {"config": copy.deepcopy(model.config), "dtype": reduce(torch.promote_types, dtypes)}
    converted = open_model(type(model), folder, options).state_dict()
    # Its class knows nothing of modules that were added to it.
    added = {name: each for name, each in tensors.items() if name in state}
    return added | {name: each for name, each in converted.items() if isinstance(each, LazyTensor)}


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
