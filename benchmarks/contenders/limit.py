"""The device's limit: direct I/O on touched huge pages, with no library in the way."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import disk, timing
from benchmarks.harness.buffers import MIB, Bytes
from benchmarks.harness.tasks import PIECE, Run, Task, Work, Workspace
from benchmarks.harness.timing import Contender

LIBRARY = disk.BUILD_DIRECTORY / "extras/benchmarks/libbare_uring.so"


@dataclass(frozen=True)
class Settings:
    block_size: int
    depth: int

    def __str__(self) -> str:
        return f"{self.block_size // 1024} KiB x {self.depth}"


SEQUENTIAL = [
    Settings(MIB // 4, 64),
    Settings(MIB, 8),
    Settings(MIB, 32),
    Settings(4 * MIB, 4),
    Settings(4 * MIB, 16),
    Settings(16 * MIB, 8),
]
SCATTERED = [Settings(PIECE, depth) for depth in (32, 64, 128, 256)]


class _Transfer(ctypes.Structure):
    _fields_ = (
        ("fd", ctypes.c_int),
        ("writing", ctypes.c_bool),
        ("memory", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("block_size", ctypes.c_uint64),
        ("offsets", ctypes.c_void_p),
    )


class Limit:
    """The loop in bare_uring.c or, where that can't run, threads. `method` says which."""

    def __init__(self, library: Path = LIBRARY) -> None:
        self._loop = ctypes.CDLL(str(library)).bare_uring_run if library.exists() else None
        if self._loop is None:
            obstacle = "the io_uring loop is not built; it needs liburing"
        elif code := self._loop(ctypes.byref(_Transfer(block_size=1)), 1):
            self._loop = None
            obstacle = f"io_uring: {os.strerror(-code)}"
        self.uses_uring = self._loop is not None
        self.method = (
            "a bare io_uring loop"
            if self.uses_uring
            else f"threads calling pread and pwrite ({obstacle})"
        )

    def best(self, workspace: Workspace, task: Task, memory: Bytes) -> Settings:
        candidates = SCATTERED if task.offsets else SEQUENTIAL
        return workspace.calibrate(
            task, candidates, lambda each, part: self.plan(each, memory, part)
        )

    def contender(self, work: Work, directory: Path, memory: Bytes) -> Contender:
        """On a file of its own, with the settings that are fastest on the first part of it."""
        path = directory / "limit"
        if work is Work.READ:
            disk.write_direct(path, memory)
        finish = path.unlink if work.writes else timing.nothing
        trial = Task(work, path, min(memory.size, 128 * MIB))
        candidates = {
            each: Contender(self.plan(each, memory, trial), finish=finish) for each in SEQUENTIAL
        }
        best = timing.fastest(candidates, before_each=lambda: disk.settle(directory))
        return Contender(self.plan(best, memory, Task(work, path, memory.size)), finish=finish)

    def plan(self, settings: Settings, memory: Bytes, task: Task) -> Run:
        """Work out the blocks now, and return the part to be timed."""
        offsets = np.array(task.offsets or range(0, task.size, settings.block_size), np.uint64)
        flags = os.O_DIRECT | (os.O_WRONLY | os.O_CREAT if task.work.writes else os.O_RDONLY)

        def by_uring(fd: int) -> None:
            assert self._loop is not None
            transfer = _Transfer(
                fd,
                task.work.writes,
                memory.ctypes.data,
                task.size,
                settings.block_size,
                offsets.ctypes.data,
            )
            if code := self._loop(ctypes.byref(transfer), settings.depth):
                raise OSError(-code, os.strerror(-code), str(task.path))

        def by_threads(fd: int) -> None:
            move = os.pwritev if task.work.writes else os.preadv

            def move_block(index: int) -> int:
                start = index * settings.block_size
                block = memory[start : min(start + settings.block_size, task.size)]
                return move(fd, [block.data], int(offsets[index]))

            with ThreadPoolExecutor(settings.depth) as pool:
                moved = sum(pool.map(move_block, range(offsets.size)))
            if moved != task.size:
                raise OSError(f"{task.path}: moved {moved} of {task.size} bytes")

        def run() -> None:
            with disk.opened(task.path, flags) as fd:
                if task.work is Work.NEW_FILE:
                    os.posix_fallocate(fd, 0, task.size)
                (by_uring if self.uses_uring else by_threads)(fd)
                if task.work.writes:
                    os.fsync(fd)
            if task.work is Work.NEW_FILE:
                disk.fsync(task.path.parent)

        return run
