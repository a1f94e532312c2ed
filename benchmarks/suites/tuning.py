"""Compare the defaults, and what `tensorferry tune` picks, with a sweep of tune's whole grid."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from benchmarks.harness import buffers, disk, options, report, timing
from benchmarks.harness.timing import Sample

Setting = tuple[tuple[str, Any], ...]

# After one turn of every setting: how many of the fastest go on, and for how many rounds.
SWEEP_HEATS = ((24, 2), (6, 4))


class Drive:
    """Does the work of one of tune's trials, but through the Python package."""

    def __init__(self, directory: Path, size: int) -> None:
        self._path = directory / "data"
        self._memory = ferry.empty(size)
        buffers.fill(np.frombuffer(memoryview(self._memory), np.uint8))
        ferry.write(self._path, self._memory)

    def _turn(self, setting: Setting) -> Sample:
        disk.drop_cache(self._path)
        with (
            ferry.Engine(**dict(setting)) as engine,
            ferry.File(self._path, "r+", engine=engine) as file,
        ):

            def write_and_read() -> None:
                file.write(self._memory).wait()
                file.sync()
                file.read(self._memory).wait()

            return timing.timed(write_and_read)

    def race(self, settings: Iterable[Setting], rounds: int) -> dict[Setting, list[Sample]]:
        def contender(setting: Setting) -> timing.Contender:
            return timing.Contender(lambda: self._turn(setting))

        contenders = {setting: contender(setting) for setting in settings}
        return timing.interleave(contenders, rounds=rounds, warm_up=False)


def ranked(samples: Mapping[Setting, list[Sample]]) -> list[Setting]:
    return sorted(samples, key=lambda key: -timing.gb_per_s(samples[key], 1).median)


def sweep(drive: Drive, grid: Mapping[str, Sequence[Any]]) -> Setting:
    everything = (tuple(zip(grid, row, strict=True)) for row in itertools.product(*grid.values()))
    order = ranked(drive.race(everything, rounds=1))
    for entrants, rounds in SWEEP_HEATS:
        order = ranked(drive.race(order[:entrants], rounds))
    return order[0]


def run_tune(program: Path, directory: Path, seconds: float) -> Any:
    command = [str(program), "tune", str(directory), f"--time={seconds}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.tuning", __doc__, rounds=32)
    add = parser.add_argument
    add("--time", type=float, default=15, help="seconds for tune (default: 15)")
    add("--program", type=Path, default=Path(sys.executable).with_name("tensorferry"))
    arguments = parser.parse_args(argv)

    with options.direct_scratch(arguments.dir) as directory:
        tuned = run_tune(arguments.program, directory, arguments.time)
        size = tuned["workload"]["size"]
        drive = Drive(directory, size)
        settings = {
            "defaults": tuple(tuned["defaults"]["engine"].items()),
            "tune's challenger": tuple((tuned["challenger"] or tuned)["engine"].items()),
            "tune's choice": tuple(tuned["engine"].items()),
            "sweep's best": sweep(drive, tuned["grid"]),
        }
        # New turns, because those that picked the winners include their luck.
        turns = drive.race(settings.values(), arguments.rounds)
        machine = report.machine(directory, ["tensorferry"])

    samples = {name: turns[setting] for name, setting in settings.items()}
    speeds = [
        [name, *(str(v) for _, v in setting), f"{timing.gb_per_s(samples[name], 2 * size):.2f}"]
        for name, setting in settings.items()
    ]
    pairs = [("defaults", "tune's challenger"), ("tune's choice", "sweep's best")]
    ratios = [[f"{a} / {b}", f"{timing.speed_ratio(samples[a], samples[b]):.2f}"] for a, b in pairs]
    print("; ".join(f"{name}: {value}" for name, value in machine.items()))
    print(f"tune: {len(tuned['trials'])} trials of {size >> 20} MiB. {tuned['verdict']}\n")
    print(report.table(["", *tuned["grid"], "GB/s"], speeds), end="\n\n")
    print(report.table(["Speeds", "Ratio"], ratios))


if __name__ == "__main__":
    main()
