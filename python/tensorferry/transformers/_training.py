"""Where Trainer and PEFT would take a streamed model for one in memory."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .._compat import transformers as compat
from .._disk.nested import replaced
from .._disk.tensor import DiskTensor, load
from .._imports import after_import
from .._types import AnyPath
from ..torch._stream import open_checkpoint
from ._accelerate import extend_accelerator
from ._lazy_models import open_state


@functools.cache
def extend_trainer_and_peft() -> None:
    """None is imported for this."""
    after_import("accelerate.accelerator", extend_accelerator)
    after_import("transformers.trainer", _extend_trainer)
    after_import("peft.peft_model", _extend_peft)


def _extend_trainer() -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    for name in compat.TRAINER_LOADS:
        setattr(trainer, name, _in_pieces(getattr(trainer, name)))


def _in_pieces(original: Callable[..., Any]) -> Callable[..., Any]:
    """Trainer would pass the whole checkpoint through memory, and skip renamed weights."""

    @functools.wraps(original)
    def load_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        weights = self.model.parameters() if isinstance(self.model, PreTrainedModel) else ()
        if not any(isinstance(each, DiskTensor) for each in weights):
            return original(self, *args, **kwargs)
        with compat.replacing(read_file=functools.partial(_open, self.model), read_shards=_load):
            return original(self, *args, **kwargs)

    return load_weights


def _open(model: Any, _: Any, filename: AnyPath, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    folder, name = os.path.split(os.fsdecode(filename))
    return open_state(model, folder) if name == SAFE_WEIGHTS_NAME else open_checkpoint(filename)


def _load(original: Any, model: Any, folder: str, strict: bool = True, **options: Any) -> Any:
    if not os.path.isfile(os.path.join(folder, SAFE_WEIGHTS_INDEX_NAME)):
        return original(model, folder, strict, **options)
    return model.load_state_dict(open_state(model, folder), strict)


def _extend_peft() -> None:
    """An adapter's `modules_to_save` are on disk, and PEFT saves only from memory."""
    module: Any = sys.modules["peft.peft_model"]
    original = module.get_peft_model_state_dict

    @functools.wraps(original)
    def in_memory(*args: Any, **kwargs: Any) -> Any:
        return replaced(original(*args, **kwargs), DiskTensor, lambda each: load([each])[0])

    module.get_peft_model_state_dict = in_memory
