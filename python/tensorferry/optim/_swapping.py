"""What the optimizers that swap their state have in common."""

import operator
import sys
from typing import Self

from torch import Tensor

from .. import _native

DEFAULT_MEMORY_LIMIT = 256 << 20
SMALLEST_MEMORY_LIMIT = 64 << 10


def parse_memory_limit(limit: int | str) -> int:
    """Bytes, from a number or from text such as "256M"."""
    if isinstance(limit, str):
        try:
            size = _native.parse_size(limit)
        except ValueError as error:
            raise ValueError(f"memory_limit: {error}") from None
    elif isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(
            f"memory_limit must be an int or text such as '256M', not {type(limit).__name__}"
        )
    else:
        size = operator.index(limit)
    if size < SMALLEST_MEMORY_LIMIT:
        raise ValueError(f"memory_limit must be at least {SMALLEST_MEMORY_LIMIT} bytes, not {size}")
    return size


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. There can be none before that slow import has happened."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, sharing its memory. Any other tensor is its own."""
    if not is_sharded(tensor):
        return tensor
    shard: Tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    return shard


class Integrity:
    """Keeps an optimizer from using state that a failure left half changed."""

    def __init__(self) -> None:
        self._damage: str | None = None
        self._action = ""

    def check(self) -> None:
        if self._damage is not None:
            raise RuntimeError(
                f"the optimizer's state is half updated, because {self._damage}; restore the "
                "model from a checkpoint, and call load_state() or load_state_dict()"
            )

    def changing(self, action: str = "a step") -> Self:
        """Around a change that needs sound state, and spoils it unless it runs to its end."""
        self.check()
        return self.replacing(action)

    def replacing(self, action: str = "loading a state") -> Self:
        """Around a change that makes the state sound if it runs to its end."""
        self._action = action
        return self

    def __enter__(self) -> None:
        # Marked first and cleared last, so there is no moment at which Ctrl-C slips through.
        self._damage = f"{self._action} has not finished"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._damage = None
        else:
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._damage = f"{self._action} ended with {cause}"
