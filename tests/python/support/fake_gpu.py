"""The simulated CUDA driver of tests/fake_gpu, for Python. It loads neither torch nor NumPy.

The library looks at the driver once in a process, so each user of this needs a new process.
"""

import atexit
import ctypes
import functools
import inspect
import math
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path

from support import missing, run_python

ROOT = Path(__file__).resolve().parents[3]
SOURCES = ROOT / "tests/fake_gpu"

# The setting `gds`, as in fake_gpu.h.
ACTIVE, ABSENT, COMPAT, FORCED_COMPAT, NO_FILE_SYSTEM, COMPAT_ALLOWED, P2PDMA = range(7)
CUDA, ROCM, CUDA_MANAGED, ONEAPI = 2, 10, 13, 14  # DLPack's device types


def compile_c(*arguments):
    compiler = shutil.which(os.environ.get("CC", "cc")) or missing("a C compiler")
    command = [compiler, "-D_GNU_SOURCE", f"-I{ROOT / 'src'}", f"-I{SOURCES}", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@functools.cache
def libraries():
    """The directory that holds both libraries. The first call builds them."""
    if built := os.environ.get("FAKE_GPU_LIBRARIES"):
        return Path(built)
    (ROOT / "build").mkdir(exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix="fake-gpu-", dir=ROOT / "build"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    cufile = SOURCES / "cufile.c"
    for name, inputs in {
        "libcuda.so.1": sorted(set(SOURCES.glob("*.c")) - {cufile}),
        "libcufile.so.0": [cufile, directory / "libcuda.so.1"],
    }.items():
        flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", f"-Wl,-soname,{name}"]
        result = compile_c(*flags, "-o", directory / name, *inputs)
        assert result.returncode == 0, result.stderr
    return directory


def variables(**settings):
    """The environment in which a new process finds the fake, with these settings."""
    search_path = [str(libraries()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": ":".join(filter(None, search_path)),
        "FAKE_GPU_LIBRARIES": str(libraries()),
        "FAKE_GPU": ",".join(f"{name}={int(value)}" for name, value in settings.items()),
    }


def on_fake_gpu(test):
    """Run a test in its own interpreter, with a FakeGpu as its argument `gpu`.

    Its other arguments must survive repr(). A misuse of the driver fails it.
    """
    signature = inspect.signature(test)

    @functools.wraps(test)
    def launch(**arguments):
        code = f"""
            from pathlib import PosixPath
            from fake_gpu import FakeGpu
            gpu = FakeGpu()
            from {test.__module__} import {test.__name__} as test
            test.__wrapped__(gpu=gpu, **{arguments!r})
            """
        child = run_python(code, **variables())
        assert (child.returncode, child.stderr) == (0, ""), child.stderr

    parameters = [each for name, each in signature.parameters.items() if name != "gpu"]
    launch.__signature__ = signature.replace(parameters=parameters)
    return launch


_CONTROLS = {
    "set": (None, c_char_p, c_int64),
    "reset": (None,),
    "count": (c_int64, c_char_p),
    "leftovers": (c_char_p,),
    "take_misuse": (c_char_p,),
    "fail": (None, c_char_p, c_uint),
    "stop_failing": (c_char_p,),
    "alloc": (c_void_p, c_int, c_size_t, c_bool),
    "free": (None, c_void_p),
    "reallocate": (None, c_void_p),
    "peek": (c_void_p, c_void_p),
    "stream": (c_void_p, c_int),
    "launch_copy": (None, c_void_p, c_void_p, c_void_p, c_size_t),
    "stall": (None, c_int, c_void_p),
    "resume": (None,),
    "synchronize": (None, c_int, c_void_p),
}


class FakeGpu:
    """The functions of fake_gpu.h, without their prefix. Make it before importing torch."""

    def __init__(self):
        self._cuda = ctypes.CDLL(str(libraries() / "libcuda.so.1"))
        ctypes.CDLL(str(libraries() / "libcufile.so.0"))
        for name, (result, *parameters) in _CONTROLS.items():
            setattr(self, name, self._bind(name, result, parameters))

    def _bind(self, name, result, parameters):
        function = self._cuda[f"fake_gpu_{name}"]
        function.restype, function.argtypes = result, parameters

        def call(*arguments):
            value = function(*(a.encode() if isinstance(a, str) else a for a in arguments))
            return value.decode() if isinstance(value, bytes) else value

        return call

    def contents(self, address, size):
        """A writable view of what device memory holds right now."""
        return memoryview((ctypes.c_char * size).from_address(self.peek(address))).cast("B")

    def array(self, data, device=0, *, managed=False):
        """New device memory: a copy of some bytes, or this many zeros."""
        size = data if isinstance(data, int) else len(data)
        array = DeviceArray(self, self.alloc(device, max(size, 1), managed), (size,), device)
        array.device_type = CUDA_MANAGED if managed else CUDA
        if not isinstance(data, int):
            self.contents(array.address, size)[:] = data
        return array

    @contextmanager
    def stalled(self, device=0, stream=None):
        self.stall(device, stream)
        try:
            yield
        finally:
            self.resume()

    @contextmanager
    def failing(self, call, skipped=0):
        self.fail(call, skipped)
        try:
            yield
        finally:
            assert self.stop_failing() == call, f"{call} was not reached"


_Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", c_void_p),
        ("deleter", _Deleter),
    )


exports = {}  # By address: the tensors that a consumer has not given back.
_give_back = _Deleter(lambda address: exports.__delitem__(address))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


class DeviceArray:
    """Bytes on a fake GPU, exported by DLPack. Its work is on the legacy default stream."""

    device_type = CUDA

    def __init__(self, gpu, address, shape, device, strides=None):
        self._gpu, self.address, self.device = gpu, address, device
        self.shape, self.strides = shape, strides

    def __len__(self):
        return math.prod(self.shape)

    def view(self, start, *shape, strides=None):
        return DeviceArray(self._gpu, self.address + start, shape, self.device, strides)

    def __bytes__(self):
        assert self.strides is None
        return bytes(self._gpu.contents(self.address, len(self)))

    def __dlpack_device__(self):
        return self.device_type, self.device

    def __dlpack__(self, *, stream=None):
        assert stream in (None, 1), "only the legacy default stream follows this array's work"
        vector = c_int64 * len(self.shape)
        shape, strides = vector(*self.shape), self.strides and vector(*self.strides)
        tensor = _ManagedTensor(self.address, *self.__dlpack_device__(), len(self.shape), 1, 8, 1)
        tensor.shape, tensor.strides, tensor.deleter = shape, strides, _give_back
        exports[ctypes.addressof(tensor)] = tensor
        return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)
