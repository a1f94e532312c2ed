"""Drop-in replacements for safetensors.torch, torch.save and torch.load."""

from .._disk.tensor import DiskTensor
from .._torch_memory import use_torch as _use_torch
from ._activations import offload_activations
from ._async_save import async_save
from ._safetensors import load_file, safe_open
from ._safetensors.model import load_model, save_model
from ._safetensors.saving import TensorWriter, save_file
from ._stream import stream
from ._zip import load, save

_use_torch()

__all__ = [
    "DiskTensor",
    "TensorWriter",
    "async_save",
    "load",
    "load_file",
    "load_model",
    "offload_activations",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "stream",
]
