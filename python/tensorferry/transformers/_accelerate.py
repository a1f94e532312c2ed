"""Where accelerate would wrap a streamed model, or ask for the addresses of its weights."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._compat import transformers as compat
from .._disk.nested import leaves_of_kind
from .._disk.tensor import DiskTensor, view_of
from .._types import AnyPath
from ..torch import load_model, save, save_file
from ..torch._stream.training import replicate, swap_if_trained


def extend_accelerator() -> None:
    kind = sys.modules["accelerate.accelerator"].Accelerator
    kind.prepare_model = _without_wrapper(kind.prepare_model)
    for name in ("save_model", "save_state", "load_state"):
        setattr(kind, name, _from_disk_to_disk(getattr(kind, name)))


def _without_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    """A model that averages its own gradients is prepared as for evaluation."""

    @functools.wraps(original)
    def prepare_model(
        self: Any, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        would_wrap = not evaluation_mode and self.distributed_type in ("MULTI_CPU", "MULTI_GPU")
        swap = swap_if_trained(model) if would_wrap else None
        prepared = original(self, model, device_placement, evaluation_mode or swap is not None)
        if swap:
            replicate(model, swap)  # Now that what was added to it is on its device.
        return prepared

    return prepare_model


def _from_disk_to_disk(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        with compat.replacing(
            identify_for_ties=_identify,
            identify_for_shards=_identify,
            write_model=functools.partial(_write, save_file),
            write_pickle=functools.partial(_write, save),
            read_model=_read,
        ):
            return original(*args, **kwargs)

    return method


def _identify(original: Any, tensor: Tensor) -> Any:
    if not isinstance(tensor, DiskTensor):
        return original(tensor)
    storage = view_of(tensor).storage
    return tensor.device, id(storage), storage.nbytes


def _write(ours: Any, original: Any, state: object, *args: Any, **kwargs: Any) -> None:
    """torch's own would empty the file first, which may be the one that the weights are in."""
    (ours if leaves_of_kind(state, DiskTensor) else original)(state, *args, **kwargs)


def _read(original: Any, model: nn.Module, path: AnyPath, **options: Any) -> Any:
    is_streamed = any(isinstance(each, DiskTensor) for each in model.parameters())
    return (load_model if is_streamed else original)(model, path, **options)
