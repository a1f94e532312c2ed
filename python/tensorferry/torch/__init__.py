"""Drop-in replacements for safetensors.torch, torch.save and torch.load."""

from ._async_save import async_save
from ._zip import load, save

__all__ = ["async_save", "load", "save"]
