"""Measure how time and memory grow when the work is ten times the usual size."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import tensorferry as ferry
import tensorferry.numpy
from benchmarks.harness import buffers, disk, memory, options, report, timing
from benchmarks.harness.buffers import MIB, PAGE
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender

SMALL = 1024


def _checked(run: Callable[[], object], is_right: Callable[[], bool], path: Path) -> Contender:
    def finish() -> None:
        if not is_right():
            raise WrongBytesError(f"the data changed on its way through {path}")
        path.unlink()

    return Contender(run, lambda: disk.settle(path.parent), finish)


def tensors(path: Path, count: int) -> Contender:
    rows = np.arange(count * SMALL // 8).reshape(count, -1)
    state, loaded = {f"experts.{index}.weight": row for index, row in enumerate(rows)}, []

    def run() -> None:
        tensorferry.numpy.save_file(state, path)
        loaded.append(tensorferry.numpy.load_file(path))

    return _checked(run, lambda: np.array_equal(list(loaded.pop().values()), rows), path)


def large_file(path: Path, size: int) -> Contender:
    data = buffers.huge_buffer(size // PAGE * PAGE + PAGE)[16 : 16 + size // PAGE * PAGE]  # Staged.
    buffers.fill(data)
    marks = data.view(np.uint64)[:: PAGE // 8]

    def run() -> None:
        ferry.write(path, data)
        marks[:] = 0
        ferry.read(path, data)

    return _checked(run, lambda: np.array_equal(marks, np.arange(marks.size)), path)


def requests(path: Path, count: int) -> Contender:
    source, into = buffers.huge_buffer(count * PAGE), buffers.huge_buffer(count * PAGE)
    buffers.fill(source)

    def run() -> None:
        into[::PAGE] = ~source[::PAGE]
        with ferry.File(path, "w") as file:
            for start, data in ((file.write, source.data), (file.read, into.data)):
                for each in [start(data[at : at + PAGE], at) for at in range(0, len(data), PAGE)]:
                    each.wait()

    return _checked(run, lambda: buffers.same(source, into), path)


WORK = {
    "tensors": (tensors, 20_000, "Tensors of 1 KiB, saved and loaded"),
    "file": (large_file, 10**9, "Bytes of one tensor, written and read"),
    "requests": (requests, 10_000, "Writes in flight, then reads"),
}


def _extra_bytes(name: str, path: Path, amount: int) -> int:
    contender = WORK[name][0](path, amount)
    memory.forget_freed()
    before = memory.resident()
    peak = memory.peak_during(contender.run)
    contender.finish()
    return peak - before - (amount * SMALL if name == "tensors" else 0)


def measure(directory: Path, name: str, divisor: int, rounds: int) -> list[str]:
    make, usual, label = WORK[name]
    amounts, path = (usual // divisor, 10 * usual // divisor), directory / name
    extra = [memory.in_fresh_process(_extra_bytes, name, path, amount) for amount in amounts]
    contenders = {amount: make(path, amount) for amount in amounts}
    small, large = timing.interleave(contenders, rounds=rounds).values()
    return [
        label,
        ", ".join(f"{amount:,}" for amount in amounts),
        ", ".join(f"{timing.seconds(side).median:.2f}" for side in (small, large)),
        f"{timing.speed_ratio(small, large):.1f}",
        ", ".join(f"{each / MIB:.0f}" for each in extra),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.scale", __doc__, rounds=3)
    parser.add_argument("--divisor", type=options.count, default=1, help="shrinks all the work")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    given = parser.parse_args(argv)
    with disk.scratch_directory(given.dir) as directory:
        rows = [measure(directory, name, given.divisor, given.rounds) for name in given.only]
    print(report.table(["Work", "Amounts", "Seconds", "Growth", "Extra MiB"], rows))


if __name__ == "__main__":
    main()
