"""DeepSpeed's DeepNVMe as a contender, on its CPU accelerator."""

import contextlib
import functools
import importlib.metadata
import os
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import disk
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import PIECE, Run, Task, Work, Workspace


@dataclass(frozen=True)
class Settings:
    block_size: int
    depth: int
    threads: int
    overlap_events: bool = True

    def __str__(self) -> str:
        overlap = "overlapped" if self.overlap_events else "in batches"
        return f"{self.block_size // 1024} KiB x {self.depth}, threads: {self.threads}, {overlap}"


SEQUENTIAL = [
    Settings(MIB, 128, 1, overlap_events=False),  # its defaults
    Settings(MIB // 4, 32, 4),
    Settings(MIB, 32, 1),
    Settings(MIB, 32, 2),
    Settings(MIB, 8, 8),
    Settings(4 * MIB, 16, 1),
    Settings(4 * MIB, 8, 4),
    Settings(8 * MIB, 32, 2),
]
SCATTERED = [Settings(PIECE, 8, threads) for threads in (1, 2, 4)] + [Settings(MIB, 128, 1, False)]


def version() -> str | None:
    try:
        return importlib.metadata.version("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return None


def prepare_environment() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja


@functools.cache
def _module() -> Any:
    """DeepNVMe's op. The first use on a machine compiles it, which takes minutes."""
    prepare_environment()
    # It holds a descriptor for every queued read.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.op_builder import AsyncIOBuilder

        return AsyncIOBuilder().load(verbose=False)


@functools.cache
def handle(settings: Settings) -> Any:
    return _module().aio_handle(
        settings.block_size, settings.depth, False, settings.overlap_events, settings.threads
    )


def pinned(size: int) -> torch.Tensor:
    """Its counterpart of `ferry.empty`. The memory stays locked until the process ends."""
    example = torch.empty(0, dtype=torch.uint8)
    tensor: torch.Tensor = handle(SEQUENTIAL[0]).new_cpu_locked_tensor(size, example)
    return tensor


def best(workspace: Workspace, task: Task, plan: Callable[[Settings, Task], Run]) -> Settings:
    return workspace.calibrate(task, SCATTERED if task.offsets else SEQUENTIAL, plan)


def transfer(aio: Any, tensor: torch.Tensor, task: Task, *, one_file: bool = True) -> Run:
    """The task on any `aio_handle`, without the syncs, which that API lacks."""
    name, whole = str(task.path), tensor[: task.size]
    places = [(name, at) if one_file else (f"{name}-{at}", 0) for at in task.offsets]
    pieces = list(zip(torch.split(whole, PIECE), places, strict=False))

    def run() -> None:
        for piece, (path, offset) in pieces:
            aio.async_pread(piece, path, offset)
        if pieces:
            finished = aio.wait()
        else:
            finished = (aio.sync_pwrite if task.work.writes else aio.sync_pread)(whole, name, 0)
        if finished != (len(pieces) or 1):
            raise OSError(f"{finished} operations finished on {name}")

    return run


def plan(tensor: torch.Tensor, settings: Settings, task: Task) -> Run:
    move = transfer(handle(settings), tensor, task)

    def run() -> None:
        move()
        if task.work.writes:
            disk.fsync(task.path)
        if task.work is Work.NEW_FILE:
            disk.fsync(task.path.parent)

    return run
