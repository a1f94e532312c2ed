"""How much memory a swapping AdamW adds to a process, and how much it writes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness.memory import proc_bytes
from benchmarks.harness.payload import GIB
from tensorferry.optim import AdamW


@dataclass(frozen=True)
class Usage:
    peak_growth: int
    written_per_step: int  # as the kernel counts what goes to the drive


def measure(directory: Path, size: int, memory_limit: int) -> Usage:
    """Two steps over `size` bytes of state, in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_two_steps, directory, size, memory_limit).result()


def _written() -> int:
    fields = dict(line.split(":") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["write_bytes"])


def _two_steps(directory: Path, size: int, memory_limit: int) -> Usage:
    # The parameters share their memory, so that the state can be larger than the machine's.
    # Each has state of its own, 1 GiB of it.
    values, gradient = (torch.randn(min(size, GIB) // 8) for _ in range(2))
    params = []
    for start in range(0, size, GIB):
        elements = min(size - start, GIB) // 8
        params.append(torch.nn.Parameter(values[:elements]))
        params[-1].grad = gradient[:elements]
    # Any first optimizer makes torch import its compiler, which is not to be counted.
    torch.optim.AdamW([torch.zeros(1)]).step()

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = proc_bytes("/proc/self/status", "VmRSS")
    optimizer = AdamW(params, swap_dir=directory, memory_limit=memory_limit)
    optimizer.step()
    written = _written()
    optimizer.step()
    return Usage(proc_bytes("/proc/self/status", "VmHWM") - before, _written() - written)
