"""How much memory work takes."""

import ctypes
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.harness.buffers import GIB

Result = TypeVar("Result")
DOES_NOT_FIT = "not run: too little memory or disk"


def proc_number(path: str, field: str) -> int:
    """Read a line such as "VmRSS:  1234 kB"."""
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(fields[field].split()[0])


def fits(directory: Path, *, on_disk: int, in_memory: int) -> bool:
    """With a GiB of each to spare."""
    available = 1024 * proc_number("/proc/meminfo", "MemAvailable")
    return on_disk + GIB <= shutil.disk_usage(directory).free and in_memory + GIB <= available


def in_fresh_process(measure: Callable[..., Result], *arguments: object) -> Result:
    """Where nothing that ran earlier can have raised the peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(measure, *arguments).result()


def forget_freed() -> None:
    """Make malloc give back what it kept of freed tensors, which a new process would not have."""
    ctypes.CDLL(None).malloc_trim(0)


def resident() -> int:
    return 1024 * proc_number("/proc/self/status", "VmRSS")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak() -> int:
    return 1024 * proc_number("/proc/self/status", "VmHWM")


def peak_during(work: Callable[[], object]) -> int:
    reset_peak()
    work()
    return peak()
