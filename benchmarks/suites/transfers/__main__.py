"""Measure the engine beside the device's limit, fio and DeepNVMe, and print the ratios."""

import argparse
import dataclasses
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorferry as ferry
from benchmarks.contenders import deepnvme, fio
from benchmarks.contenders.limit import Limit
from benchmarks.harness import memory, options, report, timing
from benchmarks.harness.jobs import Work, Workspace
from benchmarks.harness.payload import GIB, MIB
from benchmarks.harness.report import ABSENT, verdict
from benchmarks.suites.transfers import peak_memory
from benchmarks.suites.transfers.race import BUFFER, TENSOR, Race, Result
from tensorferry._native import parse_size


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    work: Work
    kind: str
    target: float


SPEED_ROWS = {
    "read": Row("`ferry.empty`, read", Work.READ, BUFFER, 0.95),
    "overwrite": Row("`ferry.empty`, overwrite", Work.OVERWRITE, BUFFER, 0.95),
    "new-file": Row("`ferry.empty`, new file", Work.NEW_FILE, BUFFER, 0.95),
    "tensor-read": Row("torch tensor, read", Work.READ, TENSOR, 0.80),
    "tensor-new-file": Row("torch tensor, new file", Work.NEW_FILE, TENSOR, 0.80),
    "scattered": Row("scattered 64 KiB reads", Work.SCATTERED, BUFFER, 0.85),
}
CPU_ROWS = {
    "cpu-read": Row("zero-copy, read", Work.READ, BUFFER, 0.02),
    "cpu-new-file": Row("zero-copy, new file", Work.NEW_FILE, BUFFER, 0.02),
    "cpu-tensor-read": Row("staged, read", Work.READ, TENSOR, 0.15),
    "cpu-tensor-new-file": Row("staged, new file", Work.NEW_FILE, TENSOR, 0.15),
}
MEMORY_ROWS = {"memory": 1, "memory-10x": 10}  # multiples of --size
MEMORY_ALLOWANCE = 16 * MIB  # beyond staging_bytes
ROW_NAMES = [*SPEED_ROWS, *CPU_ROWS, *MEMORY_ROWS]
PEER_VERSIONS = {"fio": fio.version, "deepnvme": deepnvme.version}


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
    add("--peers", nargs="*", choices=PEER_VERSIONS, help="default: those that are installed")
    add("--engine", nargs="+", type=parse_knob, default=[], help="knobs, such as block_size=4M")
    add("--json", type=Path, help="also write every sample to this file")
    arguments = parser.parse_args(argv)

    if arguments.size == 0 or arguments.size % (8 * MIB):
        parser.error("--size must be a multiple of 8M, because DeepNVMe needs whole blocks")
    arguments.rows = {name for names in arguments.rows for name in names}
    if arguments.peers is None:
        arguments.peers = [name for name, version in PEER_VERSIONS.items() if version()]
    for name in arguments.peers:
        if not PEER_VERSIONS[name]():
            parser.error(f"--peers: {name} is not installed")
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
    for multiple in (MEMORY_ROWS[name] for name in MEMORY_ROWS if name in arguments.rows):
        size = multiple * arguments.size
        readings[size] = {}
        available = memory.proc_bytes("/proc/meminfo", "MemAvailable")
        if size + GIB > min(available, shutil.disk_usage(directory).free):
            continue
        print(f"measuring: memory at {size // MIB} MiB", file=sys.stderr)
        readings[size]["tensorferry"] = peak_memory.extra_bytes(directory, size, arguments.engine)
        if multiple == 1 and "deepnvme" in arguments.peers:
            readings[size]["DeepNVMe"] = peak_memory.extra_bytes(directory, size, None)
    return readings


def speed_line(row: Row, result: Result) -> list[str]:
    limit = result.samples["limit"]
    ours, *peers = (
        timing.speed_ratio(result.samples[name], limit) if name in result.samples else None
        for name in (f"tensorferry {row.kind}", "fio", f"DeepNVMe {row.kind}")
    )
    assert ours is not None
    return [
        row.label,
        f"{timing.gb_per_s(limit, result.size):.2f}",
        f"{ours:.2f}",
        f">= {row.target:.2f} {verdict(ours.median >= row.target)}",
        *(f"{peer:.2f}" if peer else ABSENT for peer in peers),
    ]


def cpu_line(row: Row, result: Result) -> list[str]:
    cost = {name: timing.cpu_per_gib(each, result.size) for name, each in result.samples.items()}
    ours = cost[f"tensorferry {row.kind}"]
    return [
        row.label,
        f"{cost['limit']:.3f}",
        f"{ours:.3f}",
        f"<= {row.target:.2f} {verdict(ours.median <= row.target)}",
        *(f"{cost[n]:.3f}" if n in cost else ABSENT for n in ("fio", f"DeepNVMe {row.kind}")),
    ]


def memory_line(size: int, extra: dict[str, int], bound: int) -> list[str]:
    label = f"{size // MIB} MiB tensor, out and back"
    if not extra:
        return [label, "not run: too little memory or disk", ABSENT, ABSENT]
    return [
        label,
        f"{extra['tensorferry'] / MIB:.1f}",
        f"<= {bound / MIB:.0f} {verdict(extra['tensorferry'] <= bound)}",
        f"{extra['DeepNVMe'] / MIB:.1f}" if "DeepNVMe" in extra else ABSENT,
    ]


def markdown(
    arguments: argparse.Namespace,
    results: dict[Work, Result],
    extra_memory: dict[int, dict[str, int]],
    setup: dict[str, str],
) -> str:
    def chosen(rows: dict[str, Row]) -> list[tuple[Row, Result]]:
        return [(row, results[row.work]) for name, row in rows.items() if name in arguments.rows]

    bound = ferry.Engine(**arguments.engine).staging_bytes + MEMORY_ALLOWANCE
    columns = ["tensorferry", "Target", "fio", "DeepNVMe"]
    tables = [
        (
            ["Speed, as a share of the limit", "Limit, GB/s", *columns],
            [speed_line(*each) for each in chosen(SPEED_ROWS)],
        ),
        (
            ["CPU seconds per GiB", "Limit", *columns],
            [cpu_line(*each) for each in chosen(CPU_ROWS)],
        ),
        (
            ["Extra memory, MiB", "tensorferry", "Target", "DeepNVMe"],
            [memory_line(size, extra, bound) for size, extra in extra_memory.items()],
        ),
        (
            ["Work", "Contender", "Settings"],
            [[w.value, *each] for w, result in results.items() for each in result.settings.items()],
        ),
        (["Set-up", ""], [list(each) for each in setup.items()]),
    ]
    return "\n\n".join(report.table(header, lines) for header, lines in tables if lines)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    limit = Limit()
    with options.direct_scratch(arguments.dir) as directory:
        setup = {
            "Transfers": f"{arguments.size // MIB} MiB, cold cache",
            "Figures": f"median (lowest-highest) of {arguments.rounds} rounds after a warm-up",
            "Limit": limit.method,
            "Engine": str(arguments.engine or "default settings"),
            **report.machine(directory, ["tensorferry", "torch"]),
            **{name: str(PEER_VERSIONS[name]()) for name in arguments.peers},
        }
        # Memory first, while this process holds none of the large buffers.
        extra_memory = measure_memory(directory, arguments)
        results = measure_speed(directory, limit, arguments)

    print(markdown(arguments, results, extra_memory, setup))
    if arguments.json:
        document: dict[str, Any] = {
            "setup": setup,
            "results": {work.value: dataclasses.asdict(each) for work, each in results.items()},
            "extra_memory_bytes": extra_memory,
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
