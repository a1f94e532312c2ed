"""`save_pretrained` for weights on disk, which have no address to compare or to write from."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .._compat import transformers as compat
from .._disk.nested import leaves_of_kind
from .._disk.tensor import DiskTensor
from .._types import AnyPath
from ..torch import TensorWriter, save_file
from ..torch._stream import defer, evaluate
from ..torch._stream.lazy import LazyTensor
from ..torch._stream.sources import Held

Tensors = dict[str, Tensor]
# Some published models' shards. transformers would remove them, and our writer does not.
_OTHER_SHARD = re.compile(r"model\.safetensors-\d{5}-of-\d{5}\.safetensors")


@functools.cache
def extend_save_pretrained() -> None:
    """On the class: a method on the model would be a cycle, and keep its memory past `del`."""
    original = PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, self, save_directory, *args, **kwargs)
        if not any(isinstance(each, DiskTensor) for each in self.parameters()):
            return run()
        save = _Save(save_directory)
        with compat.replacing(
            drop_tied=_drop_tied, split_into_shards=save.split, write_shard=save.write
        ):
            return run()

    PreTrainedModel.save_pretrained = save_pretrained


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _drop_tied(drop: Any, tensors: Tensors, model: Any) -> Tensors:
    """For meta tensors, transformers goes by the model's ties.

    What is left is deferred, since transformers next undoes its fusions, all of them at once.
    """
    on_disk = {name: each for name, each in tensors.items() if isinstance(each, DiskTensor)}
    kept = drop(tensors | {name: _outline(each) for name, each in on_disk.items()}, model)
    return {name: defer(on_disk[name]) if name in on_disk else each for name, each in kept.items()}


class _Save:
    """Over an old model, transformers replaces shards one by one, so a failure would leave a mix.

    There it is told of a single file, and our writer makes the same shards and commits them.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._folder = os.fsdecode(folder)
        self._shard_bytes: int | None = None

    def split(self, split: Any, tensors: Tensors, filename_pattern: str, **options: Any) -> Any:
        outlines = {name: _outline(each) for name, each in tensors.items()}
        plan = split(outlines, filename_pattern=filename_pattern, **options)
        has_index, has_file = (
            os.path.exists(os.path.join(self._folder, name))
            for name in (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME)
        )
        has_usual_names = filename_pattern.format(suffix="") == SAFE_WEIGHTS_NAME
        if has_usual_names and (has_index or (has_file and plan.is_sharded)):
            shards = list(plan.filename_to_tensors.values())
            # A tensor that is alone may be over the limit.
            sizes = (sum(outlines[name].nbytes for name in each) for each in shards if each[1:])
            self._shard_bytes = max([1, *sizes])
            compat.plan_one_file(plan, [name for each in shards for name in each])
        return plan

    def write(self, _: Any, tensors: Tensors, filename: str, metadata: dict[str, str]) -> None:
        if self._shard_bytes is None:
            _write(tensors, filename, metadata, None)
            return
        _write(tensors, self._folder, metadata, self._shard_bytes)
        for name in filter(_OTHER_SHARD.fullmatch, os.listdir(self._folder)):
            os.remove(os.path.join(self._folder, name))


def _write(tensors: Tensors, path: str, metadata: dict[str, str], shard_bytes: int | None) -> None:
    """As one stream, unless some must be put together in memory, which happens one at a time."""
    if all(isinstance(each.source, Held) for each in leaves_of_kind(tensors, LazyTensor)):
        values = {name: evaluate(each) for name, each in tensors.items()}
        save_file(values, path, metadata, max_shard_size=shard_bytes)
        return
    with TensorWriter(path, metadata, shard_bytes) as out:
        for name, tensor in tensors.items():
            out.add(name, evaluate(tensor))
