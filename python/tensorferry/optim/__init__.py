"""Optimizers that keep their state on disk."""

from ._adamw import AdamW
from ._offload import offload

__all__ = ["AdamW", "offload"]
