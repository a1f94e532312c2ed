"""What DeepSpeed's PinMemoryBuilder loads: locked host memory, known to the whole process."""

import ctypes
import operator

import torch
from torch import Tensor

from .._native import Buffer, empty
from ._utils import require_tensor

_libc = ctypes.CDLL(None)

# By address. There is no lock: DeepSpeed frees from finalizers, which may interrupt anything.
_locked: dict[int, Buffer] = {}


def new_locked(count: int, example: Tensor) -> Tensor:
    dtype = require_tensor(example).dtype
    if operator.index(count) < 0:
        raise ValueError(f"num_elem must not be negative, and is {count}")
    if count == 0:
        return example.new_empty(0, device="cpu")
    memory = empty(count * dtype.itemsize)
    # Not a view: DeepSpeed frees the memory when the tensor at the root of its views is dropped.
    tensor = torch.frombuffer(memory, dtype=dtype)
    # Past RLIMIT_MEMLOCK it stays unlocked, which the engine does not mind.
    _libc.mlock(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(memory)))
    _locked[tensor.data_ptr()] = memory
    return tensor


def free_locked(address: int) -> bool:
    """Views and unfinished transfers keep the memory itself alive."""
    memory = _locked.pop(address, None)
    if memory is not None:
        _libc.munlock(ctypes.c_void_p(address), ctypes.c_size_t(len(memory)))
    return memory is not None


def is_pinned(tensor: Tensor) -> bool:
    if not require_tensor(tensor).is_cpu:
        return False
    if tensor.untyped_storage().data_ptr() in _locked or tensor.is_pinned():
        return True
    # An alias made through NumPy or DLPack has a storage of its own.
    begin = tensor.data_ptr()
    end = begin + tensor.nbytes
    return any(base <= begin and end <= base + len(each) for base, each in _locked.copy().items())


class pin_handle:
    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        return new_locked(num_elem, example_tensor)

    def free_cpu_locked_tensor(self, locked_tensor: Tensor) -> bool:
        return free_locked(require_tensor(locked_tensor).data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        return free_locked(operator.index(address))

    def is_pinned(self, buffer: Tensor) -> bool:
        return is_pinned(buffer)
