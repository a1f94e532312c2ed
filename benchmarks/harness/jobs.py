"""The work that contenders are given, with the set-up and the check around each turn."""

import enum
import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import disk, payload, timing
from benchmarks.harness.payload import MIB, Bytes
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
class Job:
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
    """The files that jobs run on. All contenders share them, and so the same disk blocks."""

    def __init__(self, directory: Path, size: int) -> None:
        self.directory = directory
        self.size = size
        self._editions = itertools.count(1)
        self._reference = payload.huge_buffer(size)
        self._lead_in = disk.LeadIn(directory, max(MIB, size // 4 // MIB * MIB))

    def job(self, work: Work) -> Job:
        """Make the file that the work needs. This ends the previous job."""
        path = self.directory / "data"
        path.unlink(missing_ok=True)
        if work is not Work.NEW_FILE:
            payload.fill(self._reference)
            disk.write_direct(path, self._reference)
        if work is not Work.SCATTERED:
            return Job(work, path, self.size)
        # Every other piece, so that no two reads can be merged.
        offsets = list(range(0, self.size, 2 * PIECE))
        random.Random(0).shuffle(offsets)
        return Job(work, path, len(offsets) * PIECE, tuple(offsets))

    def lead_in(self, job: Job) -> Run:
        return self._lead_in.for_writes if job.work.writes else self._lead_in.for_reads

    def contender(self, job: Job, run: Run, memory: Bytes | None) -> Contender:
        """Wrap `run` in a cold start and a check of every byte.

        Pass no memory for a program that has its own: then its bytes go unchecked.
        """

        def prepare() -> None:
            if memory is not None and job.work.writes:
                payload.fill(memory, next(self._editions))
            elif memory is not None:
                memory.fill(0)
            if job.work is not Work.NEW_FILE:
                disk.drop_cache(job.path)

        def finish() -> None:
            if memory is not None and not self._arrived(job, memory[: job.size]):
                raise WrongBytesError(f"{job.work.value}: memory and {job.path} differ")
            if job.work is Work.NEW_FILE:
                job.path.unlink()

        return Contender(run, prepare, finish)

    def calibrate(
        self, job: Job, candidates: Iterable[Key], plan: Callable[[Key, Job], Run]
    ) -> Key:
        """Find the fastest settings on the first part of the job."""
        size = min(job.size, CALIBRATION_SIZE // (4 if job.offsets else 1))
        trial = Job(job.work, job.path, size, job.offsets[: size // PIECE])
        return timing.fastest(
            {key: self.contender(trial, plan(key, trial), None) for key in candidates},
            before_each=lambda: disk.settle(self.directory),
        )

    def _arrived(self, job: Job, memory: Bytes) -> bool:
        if job.work is Work.SCATTERED:
            pieces = self._reference.reshape(-1, PIECE)[np.array(job.offsets) // PIECE]
            return payload.same(memory, pieces.reshape(-1))
        if job.work.writes:
            if job.path.stat().st_size != job.size:
                return False
            disk.read_direct(job.path, self._reference)
        return payload.same(memory, self._reference)
