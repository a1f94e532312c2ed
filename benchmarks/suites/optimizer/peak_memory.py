"""How much memory a swapping AdamW adds to a process, and how much it writes."""

from pathlib import Path

import torch

from benchmarks.harness import memory
from benchmarks.harness.buffers import GIB
from tensorferry.optim import AdamW


def _written() -> int:
    """As the kernel counts what goes to the drive."""
    return memory.proc_number("/proc/self/io", "write_bytes")


def two_steps(directory: Path, size: int, memory_limit: int) -> tuple[int, int]:
    """The peak's growth, and the bytes that a step writes, with `size` bytes of state."""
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

    memory.reset_peak()
    before = memory.resident()
    optimizer = AdamW(params, swap_dir=directory, memory_limit=memory_limit)
    optimizer.step()
    written = _written()
    optimizer.step()
    return memory.peak() - before, _written() - written
