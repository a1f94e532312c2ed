"""Measure the engine beside the device's limit, fio and DeepNVMe, and print the ratios."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorferry as ferry
from benchmarks.contenders import deepnvme, fio
from benchmarks.contenders.limit import Limit
from benchmarks.harness import disk, memory, options, report, timing
from benchmarks.harness.buffers import GIB, MIB
from benchmarks.harness.report import ABSENT
from benchmarks.harness.tasks import Work, Workspace
from benchmarks.suites.transfers import peak_memory
from benchmarks.suites.transfers.race import BUFFER, TENSOR, Race, Result
from tensorferry._native import parse_size


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    work: Work
    kind: str


SPEED_ROWS = {
    "read": Row("`ferry.empty`, read", Work.READ, BUFFER),
    "overwrite": Row("`ferry.empty`, overwrite", Work.OVERWRITE, BUFFER),
    "new-file": Row("`ferry.empty`, new file", Work.NEW_FILE, BUFFER),
    "tensor-read": Row("torch tensor, read", Work.READ, TENSOR),
    "tensor-new-file": Row("torch tensor, new file", Work.NEW_FILE, TENSOR),
    "scattered": Row("scattered 64 KiB reads", Work.SCATTERED, BUFFER),
}
CPU_ROWS = {
    "cpu-read": Row("zero-copy, read", Work.READ, BUFFER),
    "cpu-new-file": Row("zero-copy, new file", Work.NEW_FILE, BUFFER),
    "cpu-tensor-read": Row("staged, read", Work.READ, TENSOR),
    "cpu-tensor-new-file": Row("staged, new file", Work.NEW_FILE, TENSOR),
}
MEMORY_ROWS = {"memory": 1, "memory-10x": 10}  # multiples of --size
ROW_NAMES = [*SPEED_ROWS, *CPU_ROWS, *MEMORY_ROWS]
PEER_VERSIONS = {"fio": fio.version(), "deepnvme": deepnvme.version()}


def parse_knob(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    if value[:1].isdigit():
        return name, parse_size(value)
    return name, {"on": True, "off": False}.get(value, value)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = options.parser("benchmarks.suites.transfers", __doc__, rounds=6)
    add = parser.add_argument
    add("--size", type=parse_size, default=GIB, help="bytes per transfer (default: 1G)")
    options.add_rows(parser, ROW_NAMES)
    options.add_peers(parser, PEER_VERSIONS)
    add("--engine", nargs="+", type=parse_knob, default=[], help="knobs, such as block_size=4M")
    add("--json", type=Path, help="also write every sample to this file")
    arguments = parser.parse_args(argv)

    if arguments.size == 0 or arguments.size % (8 * MIB):
        parser.error("--size must be a multiple of 8M, because DeepNVMe needs whole blocks")
    arguments.rows = {name for names in arguments.rows for name in names}
    arguments.engine = dict(arguments.engine)
    try:
        ferry.Engine(**arguments.engine)
    except (TypeError, ValueError, OSError) as error:
        parser.error(f"--engine: {error}")
    return arguments


def measure_speed(
    directory: Path, limit: Limit, arguments: argparse.Namespace
) -> dict[Work, Result]:
    rows = [row for name, row in (SPEED_ROWS | CPU_ROWS).items() if name in arguments.rows]
    if not rows:
        return {}
    race = Race(Workspace(directory, arguments.size), limit, arguments.peers, arguments.engine)
    results = {}
    for work in Work:
        if kinds := sorted({row.kind for row in rows if row.work is work}):
            print(f"measuring: {work.value}", file=sys.stderr)
            results[work] = race.run(work, kinds, arguments.rounds)
    return results


def measure_memory(directory: Path, arguments: argparse.Namespace) -> dict[int, dict[str, int]]:
    """Extra bytes by tensor size and library. A size that does not fit has no readings."""
    readings: dict[int, dict[str, int]] = {}
    for name, multiple in MEMORY_ROWS.items():
        if name not in arguments.rows:
            continue
        size = multiple * arguments.size
        readings[size] = {}
        if not memory.fits(directory, on_disk=size, in_memory=size):
            continue
        print(f"measuring: memory at {size // MIB} MiB", file=sys.stderr)
        sides = {"tensorferry": arguments.engine}
        if multiple == 1 and "deepnvme" in arguments.peers:
            sides["DeepNVMe"] = None
        for side, knobs in sides.items():
            work = directory / "memory", size, knobs
            readings[size][side] = memory.in_fresh_process(peak_memory.extra_bytes, *work)
            disk.settle(directory)
    return readings


def columns(row: Row, figures: Mapping[str, timing.Spread], spec: str) -> list[str]:
    names = (f"tensorferry {row.kind}", "fio", f"DeepNVMe {row.kind}")
    return [format(figures[name], spec) if name in figures else ABSENT for name in names]


def speed_line(row: Row, result: Result) -> list[str]:
    limit = result.samples["limit"]
    shares = {name: timing.speed_ratio(each, limit) for name, each in result.samples.items()}
    return [row.label, f"{timing.gb_per_s(limit, result.size):.2f}", *columns(row, shares, ".2f")]


def cpu_line(row: Row, result: Result) -> list[str]:
    cost = {name: timing.cpu_per_gib(each, result.size) for name, each in result.samples.items()}
    return [row.label, f"{cost['limit']:.3f}", *columns(row, cost, ".3f")]


def memory_line(size: int, extra: dict[str, int]) -> list[str]:
    ours = f"{extra['tensorferry'] / MIB:.1f}" if extra else memory.DOES_NOT_FIT
    theirs = f"{extra['DeepNVMe'] / MIB:.1f}" if "DeepNVMe" in extra else ABSENT
    return [f"{size // MIB} MiB tensor, out and back", ours, theirs]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    limit = Limit()
    with options.direct_scratch(arguments.dir) as directory:
        setup = {
            "Transfers": f"{arguments.size // MIB} MiB, cold cache",
            **report.method(arguments.rounds, limit.method),
            "Engine": str(arguments.engine or "default settings"),
            **report.machine(directory, ["tensorferry", "torch"]),
            **{name: str(PEER_VERSIONS[name]) for name in arguments.peers},
        }
        # Memory first, while this process holds none of the large buffers.
        extra_memory = measure_memory(directory, arguments)
        results = measure_speed(directory, limit, arguments)

    def chosen(rows: dict[str, Row]) -> list[tuple[Row, Result]]:
        return [(row, results[row.work]) for name, row in rows.items() if name in arguments.rows]

    sides = ["tensorferry", "fio", "DeepNVMe"]
    speed = [speed_line(*each) for each in chosen(SPEED_ROWS)]
    extra = [memory_line(*each) for each in extra_memory.items()]
    settings = [[w.value, *each] for w, got in results.items() for each in got.settings.items()]
    tables = [
        (["Speed, as a share of the limit", "Limit, GB/s", *sides], speed),
        (["CPU seconds per GiB", "Limit", *sides], [cpu_line(*each) for each in chosen(CPU_ROWS)]),
        (["Extra memory, MiB", "tensorferry", "DeepNVMe"], extra),
        (["Work", "Contender", "Settings"], settings),
    ]
    print(report.tables(*tables, setup=setup))
    if arguments.json:
        document: dict[str, Any] = {
            "setup": setup,
            "results": {work.value: dataclasses.asdict(each) for work, each in results.items()},
            "extra_memory_bytes": extra_memory,
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
