"""How much memory this process holds."""

import ctypes
from collections.abc import Callable
from pathlib import Path


def proc_bytes(path: str, field: str) -> int:
    """Read a line such as "VmRSS:  1234 kB"."""
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def forget_freed() -> None:
    """Make malloc give back what it kept of freed tensors, which a new process would not have."""
    ctypes.CDLL(None).malloc_trim(0)


def resident() -> int:
    return proc_bytes("/proc/self/status", "VmRSS")


def peak_during(work: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return proc_bytes("/proc/self/status", "VmHWM")
