"""Helpers for the binding's tests. Importing this loads neither torch nor NumPy."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import random
import struct
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BACKENDS = ["uring", "aio", "threads"]
# Where a new process finds the tests' modules, whose names are unique across these.
TEST_FOLDERS = sorted({str(module.parent) for module in Path(__file__).parents[1].glob("*/*.py")})


def missing(what):
    """Skip for want of something, except in CI, where everything must be tested."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"missing {what}")
    pytest.skip(f"missing {what}", allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        return missing(module)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def eventually(condition):
    """Wait for something that another thread will make true."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def is_borrowed(array: bytearray):
    """A bytearray refuses to change size while anything holds its buffer."""
    try:
        array.append(0)
    except BufferError:
        return True
    array.pop()
    return False


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


def count_threads():
    return len(os.listdir("/proc/self/task"))


def memory_status(field):
    """A line of /proc/self/status, such as VmRSS, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{field}:"))


def deny_io_uring(error):
    """Make io_uring_setup fail in this process, as Docker's default profile does."""
    load_number, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    io_uring_setup, set_no_new_privileges, set_seccomp, filter_mode = 425, 38, 22, 2
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_setup),
        (give, 0, 0, fail | error),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


def run_python(code, *arguments, **variables):
    """Run code in a new interpreter whose TENSORFERRY_ variables are only those given."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TENSORFERRY_")}
    search_path = [*TEST_FOLDERS, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return subprocess.run(
        [sys.executable, "-c", inspect.cleandoc(code), *map(str, arguments)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )


def device_variables(library):
    """The environment in which the default engine's I/O passes through faulty_device.c."""
    preloads = [os.environ.get("LD_PRELOAD"), str(library)]
    return {
        "LD_PRELOAD": ":".join(filter(None, preloads)),
        "TENSORFERRY_BACKEND": "threads",
        "TENSORFERRY_DIRECT": "on",
    }


def in_new_process(test):
    """Run a test in its own interpreter, for one that changes or measures the whole process.

    Its arguments must survive repr(). One named `device` gets a FaultyDevice.
    """
    signature = inspect.signature(test)

    @functools.wraps(test)
    def launch(faulty_device_library=None, **arguments):
        variables = device_variables(faulty_device_library) if faulty_device_library else {}
        device = "device=FaultyDevice()" if faulty_device_library else ""
        code = f"""
            from pathlib import PosixPath
            from support import FaultyDevice
            from {test.__module__} import {test.__name__} as test
            test.__wrapped__(**{arguments!r}, {device})
            """
        child = run_python(code, **variables)
        assert (child.returncode, child.stderr) == (0, ""), child.stderr

    launch.__signature__ = signature.replace(
        parameters=[
            parameter.replace(name="faulty_device_library") if name == "device" else parameter
            for name, parameter in signature.parameters.items()
        ]
    )
    return launch


def fork(function):
    """Start function in a forked child. Returns a call that waits for it and checks it."""
    pid = os.fork()
    if pid == 0:
        try:
            ctypes.CDLL(None).alarm(60)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def join(exit_code=0):
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == exit_code

    return join


class Controls:
    """The variables of a preloaded library that start with a prefix, as attributes."""

    def __init__(self, prefix):
        vars(self)["_prefix"] = prefix

    def _variable(self, name):
        return ctypes.c_long.in_dll(ctypes.CDLL(None), f"{self._prefix}_{name}")

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value


class FaultyDevice(Controls):
    """The controls of faulty_device.c."""

    def __init__(self):
        super().__init__("device")

    def wait_until_busy(self):
        eventually(lambda: self.held_transfers > 0)

    @contextlib.contextmanager
    def stall(self):
        self.stalled = True
        try:
            yield
        finally:
            self.stalled = False


def run_two_ranks(module, directory):
    """Call a test module's run_rank(rank, directory) in two processes, which must both succeed."""
    code = f"import sys, {module} as this; this.run_rank(*sys.argv[1:])"

    def launch(rank):
        return run_python(code, rank, directory, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(launch, range(2)))
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(r.stderr for r in ranks)
