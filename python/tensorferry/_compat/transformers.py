"""The private steps of transformers' loading, saving and Trainer, and accelerate's.

We run those as they are, and replace only the steps that touch the weights' bytes.
"""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel, modeling_utils

from .operators import signature_of

# Until then, transformers' grouped product asks for the address of its weight.
GROUPED_PRODUCT_NEEDS_MEMORY = torch.__version__ < "2.11"

Step = Callable[..., Any]  # Called with the step that it replaces, and then with its arguments.
_STEPS = {
    "choose_quantizer": (modeling_utils, "get_hf_quantizer"),
    "find_rank_files": (modeling_utils, "_get_resolved_distributed_checkpoint_files"),
    "load_weights": (PreTrainedModel, "_load_pretrained_model"),
    "initialize": (PreTrainedModel, "_initialize_missing_keys"),
    "drop_tied": (modeling_utils, "remove_tied_weights_from_state_dict"),
    "split_into_shards": (modeling_utils, "split_torch_state_dict_into_shards"),
    "write_shard": (modeling_utils, "safe_save_file"),
    # By name, since only training needs these, and they are slow to import.
    "read_file": ("safetensors.torch", "load_file"),
    "read_shards": ("transformers.trainer", "load_sharded_checkpoint"),
    "identify_for_ties": ("accelerate.utils.other", "id_tensor_storage"),
    "identify_for_shards": ("huggingface_hub.serialization._torch", "get_torch_storage_id"),
    "write_model": ("accelerate.utils.other", "safe_save_file"),
    "write_pickle": (torch, "save"),
    "read_model": ("accelerate.checkpointing", "load_model"),
}
TRAINER_LOADS = "_load_from_checkpoint", "_load_best_model"
# Without one of accelerate's, a model in memory is none the worse, and a streamed one raises.
_NOT_IN_EVERY_RELEASE = {"find_rank_files", "identify_for_ties", "identify_for_shards"}
_NOT_IN_EVERY_RELEASE |= {"write_model", "read_model"}
_replacing = threading.RLock()


@contextmanager
def replacing(**steps: Step) -> Iterator[None]:
    """For this thread. Others get transformers' own steps meanwhile."""
    with _replacing, ExitStack() as undo:
        for step, replacement in steps.items():
            owner, name = _STEPS[step]
            owner = import_module(owner) if isinstance(owner, str) else owner
            if not hasattr(owner, name):
                if step in _NOT_IN_EVERY_RELEASE:
                    continue
                raise RuntimeError(
                    f"tensorferry does not know transformers {transformers.__version__}, which "
                    f"has no {name}; it needs a release of version 5"
                )
            held = inspect.getattr_static(owner, name)
            undo.callback(setattr, owner, name, held)
            stand_in = _for_this_thread(replacement, getattr(owner, name))
            is_static = isinstance(held, staticmethod)
            setattr(owner, name, staticmethod(stand_in) if is_static else stand_in)
        yield


def _for_this_thread(ours: Step, original: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return ours(original, *args, **kwargs)
        return original(*args, **kwargs)

    return stand_in


class _SparingFiles(dict[str, list[str]]):
    """Before it writes, save_pretrained removes the old shards that are not in its plan."""

    def __contains__(self, name: object) -> bool:
        return True


def plan_one_file(plan: Any, names: list[str]) -> None:
    """Then write_shard gets all these tensors, and no shard or index is touched besides."""
    plan.filename_to_tensors = _SparingFiles({transformers.utils.SAFE_WEIGHTS_NAME: names})
    plan.is_sharded = False


class Sparing(TorchDispatchMode):
    """Skips the operators that would change a tensor of one kind."""

    def __init__(self, kind: type[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = kind

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if signature_of(func).changed == ("self",) and isinstance(args[0], self._kind):
            return args[0]
        return func(*args, **kwargs or {})


def has_converted_weights(model: Any) -> bool:
    """Whether loading renamed or rearranged any. A transposed one may keep its name and shape."""
    return bool(getattr(model, "_weight_conversions", None))


def fill_tie_sources(model: Any, report: Any) -> None:
    """Where a checkpoint has only the other name, transformers would first make random weights."""
    for target, source in model.all_tied_weights_keys.items():
        if source in report.missing_keys and target not in report.missing_keys:
            owner, _, name = source.rpartition(".")
            tensor: Tensor = model.get_parameter_or_buffer(target)
            setattr(model.get_submodule(owner), name, tensor)
            report.missing_keys.discard(source)


def missing_weights(model: Any, report: Any) -> set[str]:
    """Of a load's report, less those that a tie will fill or that the model does without."""
    report = copy.deepcopy(report)
    report.missing_keys -= model.all_tied_weights_keys.keys()
    model._adjust_missing_and_unexpected_keys(report)
    return set(report.missing_keys)
