"""Real torch CUDA tensors over the fake GPU's memory, for a process that has a FakeGpu.

Their storages, views and addresses are torch's own, and fault if the CPU reads them. Only the
kernels are replaced: each waits for the current stream, then runs on the CPU. After
allow_backward(), backward runs on autograd's own thread for the device, on the default stream.
"""

import contextlib
import ctypes
import re
import threading
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

# Other operations are built from these or are views. Any that is neither raises.
KERNELS = """
    copy_ fill_.Scalar zero_ equal _local_scalar_dense normal_ uniform_ cat clone neg
    add.Tensor add_.Tensor sub.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor sqrt
    lerp_.Scalar addcmul_ addcdiv_ maximum maximum.out
    _foreach_add_.List _foreach_add_.Scalar _foreach_mul_.Scalar _foreach_lerp_.Scalar
    _foreach_addcmul_.Scalar _foreach_sqrt _foreach_div_.ScalarList _foreach_addcdiv_.ScalarList
    _foreach_copy_ linalg_vector_norm mm addmm tanh embedding
    tanh_backward embedding_dense_backward sum.dim_IntList pow.Tensor_Scalar sin cos reciprocal
    clamp abs eq.Tensor ne.Scalar ne.Tensor ge.Scalar lt.Scalar bitwise_and.Tensor any index.Tensor
    _foreach_norm.Scalar _foreach_mul_.Tensor _amp_update_scale_
    _amp_foreach_non_finite_check_and_unscale_
    """.split()  # noqa: SIM905

_gpu = None
_library = None
_table = None
_current = threading.local()


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return getattr(_current, "device", 0) if index is None else index


class Stream:
    def __init__(self, device=None, handle=None):
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = _gpu.stream(self.device.index) if handle is None else handle

    def synchronize(self):
        _gpu.synchronize(self.device.index, self.cuda_stream)

    # Kernels here have ended when they return, so an event need only stand for its stream.
    def record_event(self):
        return self

    def wait_stream(self, stream):
        stream.synchronize()

    wait_event = wait_stream


def current_stream(device=None):
    return getattr(_current, f"stream{_index(device)}", None) or Stream(device, handle=0)


def _exchange_device(index):
    before = _index()
    _current.device = before if index < 0 else index
    return before


@contextlib.contextmanager
def _setting(name, value):
    before = vars(_current).copy()
    setattr(_current, name, value)
    try:
        yield
    finally:
        vars(_current).clear()
        vars(_current).update(before)


def _over(storage, dtype, shape, strides, offset=0):
    metadata = {"dtype": dtype, "size": shape, "stride": strides, "storage_offset": offset}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)


def _empty_strided(shape, strides, *, dtype=None, device=None, **_):
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    size = model.untyped_storage().nbytes()
    address = _gpu.alloc(_index(device), size, False) if size else 0
    place = torch.device("cuda", _index(device))
    storage = torch._C._construct_storage_from_data_pointer(address, place, size)
    return _over(storage, model.dtype, shape, strides)


def _empty(shape, *, dtype=None, device=None, memory_format=None, **_):
    model = torch.empty(shape, device="meta", memory_format=memory_format)
    return _empty_strided(shape, model.stride(), dtype=dtype, device=device)


def _set(tensor, storage, offset=0, shape=None, strides=()):
    shape = [storage.nbytes() // tensor.itemsize] if shape is None else shape
    strides = strides or torch.empty(shape, device="meta").stride()
    tensor.data = _over(storage, tensor.dtype, shape, strides, offset)
    return tensor


def _on_cpu(value):
    """A CPU tensor that shares a CUDA tensor's contents."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    current_stream(value.device).synchronize()
    theirs = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        _gpu.peek(theirs.data_ptr()) or 0, torch.device("cpu"), theirs.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _kernel(operation):
    def run(*arguments, **options):
        given = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        aliases = {id(each): _on_cpu(each) for each in given}
        originals = {id(aliases[id(each)]): each for each in given}
        device = next(each.device for each in given if each.is_cuda)

        def on_gpu(value):
            if not torch.is_tensor(value) or id(value) in originals:
                return originals.get(id(value), value)
            result = _empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
            _on_cpu(result).copy_(value)
            return result

        arguments, options = tree_map(lambda v: aliases.get(id(v), v), (arguments, options))
        return tree_map(on_gpu, operation(*arguments, **options))

    return run


def _without_pinning(factory):
    return lambda *arguments, pin_memory=False, **options: factory(*arguments, **options)


def install(gpu):
    global _gpu, _library
    _gpu, _library = gpu, torch.library.Library("aten", "IMPL")
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "set_.source_Storage": _set,
        "set_.source_Storage_storage_offset": _set,
    }
    for name in KERNELS:
        packet, _, overload = name.partition(".")
        kernels[name] = _kernel(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA")

    torch._C._ensureCUDADeviceGuardSet()  # One that does not call the CUDA runtime.
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.empty = _without_pinning(torch.empty)
    vars(torch.cuda).update(
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_name=lambda device=None: "simulated",
        current_device=_index,
        current_stream=current_stream,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: current_stream(device).synchronize(),
        Stream=Stream,
        stream=lambda stream: _setting(f"stream{stream.device.index}", stream),
    )


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)
def _has_primary_context(hooks, index):
    return True


def allow_backward():
    """Autograd asks torch's CUDA hooks for a context, so they get a table with another answer."""
    global _table
    folder = Path(torch.__file__).parent
    header = (folder / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    slot = re.findall(r"^ *virtual .*?(\w+)\(", header, re.M).index("hasPrimaryContext")
    slot += 1  # The destructor has two.
    get_hooks = ctypes.CDLL(folder / "lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, lead = get_hooks(), 2  # Two words come before the functions.
    words = ctypes.c_void_p * 128
    _table = words.from_buffer_copy(words.from_address(hooks[0] - lead * 8))
    _table[lead + slot] = ctypes.cast(_has_primary_context, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(_table) + lead * 8
