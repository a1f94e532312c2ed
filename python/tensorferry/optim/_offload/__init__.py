"""Any per-parameter torch optimizer, with its state on disk."""

from .optimizer import Offloaded, offload

__all__ = ["Offloaded", "offload"]
