"""tensorferry as a contender, through its public Python API."""

from typing import Any

import tensorferry as ferry
from benchmarks.harness.tasks import PIECE, Run, Task, Work

PATHS = {"zero_copy_bytes": "zero-copy", "staged_bytes": "staged", "cached_bytes": "cached"}


def plan(engine: ferry.Engine, memory: Any, task: Task) -> Run:
    """Opening and closing the file are timed, as they are for the limit."""
    pieces = [
        (memoryview(memory)[index * PIECE : (index + 1) * PIECE], offset)
        for index, offset in enumerate(task.offsets)
    ]

    def overwrite() -> None:
        with ferry.File(task.path, "r+", engine=engine) as file:
            file.write(memory).wait()
            file.sync()

    def read_pieces() -> None:
        with ferry.File(task.path, "r", engine=engine) as file:
            file.read_many(pieces).wait()

    runs: dict[Work, Run] = {
        Work.READ: lambda: ferry.read(task.path, memory, engine=engine),
        Work.OVERWRITE: overwrite,
        Work.NEW_FILE: lambda: ferry.write(task.path, memory, engine=engine),
        Work.SCATTERED: read_pieces,
    }
    return runs[task.work]


def paths_taken(engine: ferry.Engine) -> str:
    """How the engine's bytes have travelled so far, such as "98% staged, 2% zero-copy"."""
    stats = engine.stats()
    total = sum(stats[field] for field in PATHS)
    used = sorted((field for field in PATHS if stats[field]), key=lambda field: -stats[field])
    return ", ".join(f"{stats[field] / total:.1%} {PATHS[field]}" for field in used)
