"""The route of transformers' Trainer, which hands an optimizer's snapshot to torch.save."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .._compat.serialization import has_usual_alignment
from .._disk.loans import while_lending
from .patches import is_stand_in
from .routes import Declined


def save_optimizer(original: Any, /, self: Any, output_dir: Any) -> None:
    """The state goes from its store to the checkpoint, with no copy on the way."""
    # Not imported here: loads take that import for a sign that states belong on disk.
    kind = getattr(sys.modules.get("tensorferry.optim._base"), "DiskOptimizer", ())
    candidates: Any = self.optimizer, getattr(self.optimizer, "optimizer", None)  # accelerate's.
    optimizer: Any = next((each for each in candidates if isinstance(each, kind)), None)
    if optimizer is None:
        raise Declined("the optimizer's state is not on disk")
    if any(getattr(self, name, True) for name in ("is_deepspeed_enabled", "is_fsdp_enabled")):
        raise Declined("DeepSpeed or FSDP saves the optimizer")
    if not (is_stand_in(torch.save) and has_usual_alignment()):
        raise Declined("torch's own save would read all the state into memory")
    save = functools.partial(original, self, output_dir)
    while_lending(optimizer._access, optimizer._scratch, save)
