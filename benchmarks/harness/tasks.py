"""The work that contenders are given, with the set-up and the check around each turn."""

import enum
import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import buffers, disk, timing
from benchmarks.harness.buffers import MIB, Bytes
from benchmarks.harness.timing import Contender, Key

PIECE = 64 * 1024
CALIBRATION_SIZE = 256 * MIB

Run = Callable[[], object]


class Work(enum.Enum):
    READ = "read"
    OVERWRITE = "overwrite"
    NEW_FILE = "new file"
    SCATTERED = "scattered"

    @property
    def writes(self) -> bool:
        return self in (Work.OVERWRITE, Work.NEW_FILE)


@dataclass(frozen=True)
class Task:
    """Move `size` bytes between the start of some memory and `path`.

    Writes end with an fsync of the file, and of its directory if the file is new.
    """

    work: Work
    path: Path
    size: int
    offsets: tuple[int, ...] = ()  # scattered: where in the file each PIECE of memory is


class WrongBytesError(Exception):
    """A contender reported success, and the data says otherwise."""


class Workspace:
    """The files that tasks run on. All contenders share them, and so the same disk blocks."""

    def __init__(self, directory: Path, size: int) -> None:
        self.directory = directory
        self.size = size
        self._editions = itertools.count(1)
        self._reference = buffers.huge_buffer(size)
        self._lead_in = disk.LeadIn(directory, max(MIB, size // 4 // MIB * MIB))

    def task(self, work: Work) -> Task:
        """Make the file that the work needs. This ends the previous task."""
        path = self.directory / "data"
        path.unlink(missing_ok=True)
        if work is not Work.NEW_FILE:
            buffers.fill(self._reference)
            disk.write_direct(path, self._reference)
        if work is not Work.SCATTERED:
            return Task(work, path, self.size)
        # Every other piece, so that no two reads can be merged.
        offsets = list(range(0, self.size, 2 * PIECE))
        random.Random(0).shuffle(offsets)
        return Task(work, path, len(offsets) * PIECE, tuple(offsets))

    def lead_in(self, task: Task) -> Run:
        return self._lead_in.for_writes if task.work.writes else self._lead_in.for_reads

    def contender(self, task: Task, run: Run, memory: Bytes | None) -> Contender:
        """Wrap `run` in a cold start and a check of every byte.

        Pass no memory for a program that has its own: then its bytes go unchecked.
        """

        def prepare() -> None:
            if memory is not None and task.work.writes:
                buffers.fill(memory, next(self._editions))
            elif memory is not None:
                memory.fill(0)
            if task.work is not Work.NEW_FILE:
                disk.drop_cache(task.path)

        def finish() -> None:
            if memory is not None and not self._arrived(task, memory[: task.size]):
                raise WrongBytesError(f"{task.work.value}: memory and {task.path} differ")
            if task.work is Work.NEW_FILE:
                task.path.unlink()

        return Contender(run, prepare, finish)

    def calibrate(
        self, task: Task, candidates: Iterable[Key], plan: Callable[[Key, Task], Run]
    ) -> Key:
        """Find the fastest settings on the first part of the task."""
        size = min(task.size, CALIBRATION_SIZE // (4 if task.offsets else 1))
        trial = Task(task.work, task.path, size, task.offsets[: size // PIECE])
        return timing.fastest(
            {key: self.contender(trial, plan(key, trial), None) for key in candidates},
            before_each=lambda: disk.settle(self.directory),
        )

    def _arrived(self, task: Task, memory: Bytes) -> bool:
        if task.work is Work.SCATTERED:
            pieces = self._reference.reshape(-1, PIECE)[np.array(task.offsets) // PIECE]
            return buffers.same(memory, pieces.reshape(-1))
        if task.work.writes:
            if task.path.stat().st_size != task.size:
                return False
            disk.read_direct(task.path, self._reference)
        return buffers.same(memory, self._reference)
