"""tensorferry as a contender, through its public Python API."""

from typing import Any

import tensorferry as ferry
from benchmarks.harness.jobs import PIECE, Job, Run, Work

PATHS = {"zero_copy_bytes": "zero-copy", "staged_bytes": "staged", "cached_bytes": "cached"}


def plan(engine: ferry.Engine, memory: Any, job: Job) -> Run:
    """Opening and closing the file are timed, as they are for the limit."""
    pieces = [
        (memoryview(memory)[index * PIECE : (index + 1) * PIECE], offset)
        for index, offset in enumerate(job.offsets)
    ]

    def overwrite() -> None:
        with ferry.File(job.path, "r+", engine=engine) as file:
            file.write(memory).wait()
            file.sync()

    def read_pieces() -> None:
        with ferry.File(job.path, "r", engine=engine) as file:
            file.read_many(pieces).wait()

    runs: dict[Work, Run] = {
        Work.READ: lambda: ferry.read(job.path, memory, engine=engine),
        Work.OVERWRITE: overwrite,
        Work.NEW_FILE: lambda: ferry.write(job.path, memory, engine=engine),
        Work.SCATTERED: read_pieces,
    }
    return runs[job.work]


def paths_taken(engine: ferry.Engine) -> str:
    """How the engine's bytes have travelled so far, such as "98% staged, 2% zero-copy"."""
    stats = engine.stats()
    total = sum(stats[field] for field in PATHS)
    used = sorted((field for field in PATHS if stats[field]), key=lambda field: -stats[field])
    return ", ".join(f"{stats[field] / total:.1%} {PATHS[field]}" for field in used)
