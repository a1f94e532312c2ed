"""Measure saves and loads beside the stock libraries and the device's limit, and print ratios."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders.checkpoints import STOCK
from benchmarks.contenders.limit import Limit
from benchmarks.harness import memory, options, report, state_dicts, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.report import ABSENT
from benchmarks.suites.checkpoints import peak_memory
from benchmarks.suites.checkpoints.peak_memory import ASYNC
from benchmarks.suites.checkpoints.race import LIMIT, Races, Samples
from tensorferry._native import parse_size

FORMATS = ("safetensors", "torch", "dcp")
SPEED_WORK = {"save": "Save", "load": "Cold load", "warm": "Warm load"}
SMALL = "small-"
MEMORY_WORK = {"memory": 1, "memory10x": 10}  # multiples of --size
WORK = {
    **dict.fromkeys(SPEED_WORK, FORMATS),
    "stall": ("safetensors", "torch"),
    **dict.fromkeys((f"{SMALL}save", f"{SMALL}load"), FORMATS),
    **dict.fromkeys(MEMORY_WORK, (*FORMATS, ASYNC)),
}
ROW_NAMES = [f"{work}-{kind}" for work, kinds in WORK.items() for kind in kinds]
PEERS = ("deepspeed", "fastsafetensors")

SPEED_HEADER = ["Work", "Format", "GB/s", "x stock", "Of the limit", "Stock", "Peer"]
STALL_HEADER = ["Stall in async_save", "ms", "memcpy, ms", "x memcpy"]
MEMORY_HEADER = ["Extra memory, MiB", "Format", "Save", "Load"]
Lines = list[list[str]]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = options.parser("benchmarks.suites.checkpoints", __doc__, rounds=5)
    add = parser.add_argument
    add("--size", type=parse_size, default=10**9, help="of the transformer (default: 1 GB)")
    add("--count", type=options.count, default=20_000, help="of the small tensors")
    options.add_rows(parser, ROW_NAMES)
    options.add_peers(parser, {name: importlib.util.find_spec(name) for name in PEERS})
    add("--json", type=Path, help="also write the samples of saves and loads to this file")
    arguments = parser.parse_args(argv)

    if not arguments.size:
        parser.error("--size must be at least 1")
    arguments.rows = {name for names in arguments.rows for name in names}
    return arguments


def chosen(arguments: argparse.Namespace, work: str) -> list[str]:
    return [kind for kind in WORK.get(work, ()) if f"{work}-{kind}" in arguments.rows]


def speed_lines(label: str, samples: Samples, size: int) -> Iterator[list[str]]:
    """The last three columns are shares of the limit, which for a warm load is a memcpy."""
    limit = samples[LIMIT]
    yield [label, "limit", f"{timing.gb_per_s(limit, size):.2f}", *[ABSENT] * 4]
    for kind in dict.fromkeys(kind for kind, _ in samples if kind):
        turns = {name: each for (own, name), each in samples.items() if own == kind}
        ours, stock = turns.pop("tensorferry"), turns.pop(STOCK[kind].name)
        peers = [f"{n} {timing.speed_ratio(each, limit).median:.2f}" for n, each in turns.items()]
        yield [
            label,
            kind,
            f"{timing.gb_per_s(ours, size).median:.2f}",
            f"{timing.speed_ratio(ours, stock):.2f}",
            f"{timing.speed_ratio(ours, limit).median:.2f}",
            f"{timing.speed_ratio(stock, limit).median:.2f}",
            ", ".join(peers) or ABSENT,
        ]


def stall_lines(samples: Samples) -> Iterator[list[str]]:
    copy = samples.pop(LIMIT)
    for (kind, _), ours in samples.items():
        times = (f"{timing.seconds(each, 1e3).median:.0f}" for each in (ours, copy))
        yield [kind, *times, f"{timing.speed_ratio(copy, ours):.2f}"]


def measure_speed(
    directory: Path,
    limit: Limit,
    arguments: argparse.Namespace,
    prefix: str,
    results: dict[str, Any],
) -> tuple[Lines, Lines]:
    """The speed lines and the stall lines of the transformer or, with SMALL, the small tensors."""
    works = [work for work in (*SPEED_WORK, "stall") if chosen(arguments, prefix + work)]
    speed: Lines = []
    stall: Lines = []
    if not works:
        return speed, stall
    if prefix:
        state = state_dicts.small_tensors(arguments.count)
    else:
        state = state_dicts.transformer(arguments.size)
    races = Races(directory, state, limit, arguments.peers, arguments.rounds)
    for work in works:
        print(f"measuring: {prefix}{work}", file=sys.stderr)
        kinds = chosen(arguments, prefix + work)
        if work == "stall":
            stall += stall_lines(races.stall(kinds))
            continue
        samples = races.save(kinds) if work == "save" else races.load(kinds, warm=work == "warm")
        results[prefix + work] = {
            "size": races.size,
            "samples": {f"{name} {kind}".strip(): each for (kind, name), each in samples.items()},
        }
        label = SPEED_WORK[work] + (f", {arguments.count:,} small" if prefix else "")
        speed += speed_lines(label, samples, races.size)
    return speed, stall


def measure_memory(directory: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    for work, multiple in MEMORY_WORK.items():
        size = multiple * arguments.size
        label = f"{size / 1e9:.3g} GB"
        kinds = chosen(arguments, work)
        held = {kind: size * (1 + (kind == ASYNC)) for kind in kinds}
        fitting = [k for k in kinds if memory.fits(directory, on_disk=size, in_memory=held[k])]
        extra = {}
        if fitting:
            print(f"measuring: memory at {label}", file=sys.stderr)
            extra = memory.in_fresh_process(peak_memory.extra_bytes, directory, size, fitting)
        for kind in kinds:
            if kind in extra:
                yield [label, kind, *(f"{each / MIB:.0f}" for each in extra[kind])]
            else:
                yield [label, kind, memory.DOES_NOT_FIT, ABSENT]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    limit = Limit()
    results: dict[str, Any] = {}
    with options.direct_scratch(arguments.dir) as directory:
        setup = {
            **report.method(arguments.rounds, limit.method),
            **report.machine(directory, ["tensorferry", "torch", "safetensors", *arguments.peers]),
        }
        # Memory first, while this process holds none of the large buffers.
        extra_memory = list(measure_memory(directory, arguments))
        speed, stall = measure_speed(directory, limit, arguments, "", results)
        speed += measure_speed(directory, limit, arguments, SMALL, results)[0]

    tables = (SPEED_HEADER, speed), (STALL_HEADER, stall), (MEMORY_HEADER, extra_memory)
    print(report.tables(*tables, setup=setup))
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, "results": results}, default=vars))


if __name__ == "__main__":
    main()
