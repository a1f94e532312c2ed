"""Measure one transfer of each size beside plain pread and pwrite doing the same job."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tensorferry as ferry
from benchmarks.harness import buffers, disk, options, report, timing
from benchmarks.harness.buffers import GIB, MIB

SIZES = [4096, 64 * 1024, 256 * 1024, MIB, 4 * MIB, 16 * MIB, 128 * MIB, GIB]
TASKS = ["warm read", "cold read", "write and fsync"]
REST_S = 0.002  # Long enough for the workers to fall asleep.


def whole(move: Callable[..., int], fd: int, memory: memoryview) -> None:
    done = 0
    while done < len(memory):
        done += move(fd, [memory[done:]], done)


@contextmanager
def contenders(task: str, path: Path, data: buffers.Bytes) -> Iterator[dict[str, timing.Contender]]:
    """Both sides hold the file open, and use the same ordinary, touched memory."""
    array = data.copy()
    memory = array.data
    writes = task == "write and fsync"
    path.write_bytes(data.data)

    def prepare() -> None:
        if task != "warm read":
            disk.drop_cache(path)
        if not writes:
            array[:] = 0
        if data.size > 4 * MIB:
            buffers.warm_free_memory(data.size)  # For the page cache.

    def check() -> None:
        found = np.fromfile(path, np.uint8) if writes else array
        if not np.array_equal(found, data):
            raise RuntimeError(f"{task} of {data.size} bytes went wrong")

    with disk.opened(path, os.O_RDWR) as fd, ferry.File(path, "r+" if writes else "r") as file:

        def plain() -> None:
            whole(os.pwritev if writes else os.preadv, fd, memory)
            if writes:
                os.fsync(fd)

        def ours() -> None:
            (file.write if writes else file.read)(memory).wait()
            if writes:
                file.sync()

        os.fsync(fd)
        yield {run.__name__: timing.Contender(run, prepare, check) for run in (plain, ours)}


def measure(task: str, path: Path, size: int, rest_s: float) -> str:
    data = buffers.huge_buffer(size)
    buffers.fill(data)
    rounds = min(max(256 * MIB // size, 4), 100)
    rest = functools.partial(time.sleep, rest_s) if rest_s else timing.nothing
    with contenders(task, path, data) as both:
        samples = timing.interleave(both, rounds=rounds, before_each=rest)
    plain, ours = (timing.seconds(samples[name]).median for name in both)
    return f"{ours * 1e6:,.0f} / {plain * 1e6:,.0f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.sizes", __doc__)
    parser.add_argument(
        "--largest-kib", type=options.count, default=GIB // 1024, help="default: 1 GiB"
    )
    arguments = parser.parse_args(argv)
    with disk.scratch_directory(arguments.dir) as directory:
        cases = [(size, 0.0) for size in SIZES] + [(size, REST_S) for size in SIZES[:3]]
        rows = [
            [
                f"{size // 1024:,} KiB{', after a rest' if rest_s else ''}",
                *(measure(task, directory / "file", size, rest_s) for task in TASKS),
            ]
            for size, rest_s in cases
            if size <= arguments.largest_kib * 1024
        ]
    print(report.table(["Microseconds, tensorferry / plain", *TASKS], rows))


if __name__ == "__main__":
    main()
