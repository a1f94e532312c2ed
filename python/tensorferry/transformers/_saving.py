"""`save_pretrained` for weights on disk, which have no address to compare or to write from."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._compat import transformers as compat
from .._disk.nested import leaves_of_kind
from .._disk.tensor import DiskTensor
from ..torch import TensorWriter, save_file
from ..torch._stream import defer, evaluate
from ..torch._stream.lazy import LazyTensor
from ..torch._stream.sources import Held

Tensors = dict[str, Tensor]


@functools.cache
def extend_save_pretrained() -> None:
    """On the class: a method on the model would be a cycle, and keep its memory past `del`."""
    original = PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, DiskTensor) for each in self.parameters()):
            return original(self, *args, **kwargs)
        with compat.replacing(drop_tied=_drop_tied, split_into_shards=_split, write_shard=_write):
            return original(self, *args, **kwargs)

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


def _split(split: Any, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
    return split({name: _outline(each) for name, each in tensors.items()}, *args, **kwargs)


def _write(_: Any, tensors: Tensors, filename: str, metadata: dict[str, str]) -> None:
    """As one stream, unless some must be put together in memory, which happens one at a time."""
    if all(isinstance(each.source, Held) for each in leaves_of_kind(tensors, LazyTensor)):
        save_file({name: evaluate(each) for name, each in tensors.items()}, filename, metadata)
        return
    with TensorWriter(filename, metadata) as out:
        for name, tensor in tensors.items():
            out.add(name, evaluate(tensor))
