"""torch.optim.AdamW, with its state on disk and its step in C."""

from .optimizer import AdamW

__all__ = ["AdamW"]
