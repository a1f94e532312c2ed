"""Measure transformers, Trainer, Lightning and Python's start-up under the switch."""

import os
import sys
from collections.abc import Sequence

import tensorferry
from benchmarks.harness import options, report
from benchmarks.harness.timing import seconds, speed_ratio
from benchmarks.suites.switch import processes
from benchmarks.suites.switch.races import Line, Races
from tensorferry._native import parse_size

RACES = {
    "load-cold": Races.cold_loads,
    "load-warm": Races.warm_loads,
    "save-pretrained": Races.save_pretrained,
    "save-trainer": Races.trainer_checkpoints,
}
RACE_HEADER = ["Work", "Ours, ms", "Beside", "Its ms", "Speed, as a multiple"]


def cells(line: Line) -> list[str]:
    ours, other = (f"{seconds(each, 1e3).median:,.0f}" for each in (line.ours, line.others))
    return [line.work, ours, line.other, other, f"{speed_ratio(line.ours, line.others):.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.switch", __doc__, rounds=7)
    parser.add_argument("--size", type=parse_size, default=10**9, help="default: 1 GB")
    parser.add_argument(
        "--states",
        nargs="+",
        type=parse_size,
        default=[6 * 10**8, 6 * 10**9],
        help="of the optimizer, for the memory rows (default: 0.6 GB and 6 GB)",
    )
    options.add_rows(parser, [*RACES, "start-up", *processes.MEMORY_ROWS])
    arguments = parser.parse_args(argv)
    if not arguments.size:
        parser.error("--size must be at least 1")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    tensorferry.uninstall()  # In case TENSORFERRY is set.
    lines: list[list[str]] = []
    start_ups, rises = [], []
    with options.direct_scratch(arguments.dir) as directory:
        races = Races(directory, arguments.size, arguments.rounds)
        setup = report.method(arguments.rounds, races.limit.method)
        setup |= report.machine(directory, ["tensorferry", "torch", "safetensors", "transformers"])
        for name in dict.fromkeys(name for names in arguments.rows for name in names):
            print(f"measuring: {name}", file=sys.stderr)
            if name in RACES:
                for line in RACES[name](races):
                    lines.append(cells(line))
                    print(*lines[-1], sep=" | ", file=sys.stderr)
            elif name == "start-up":
                start_ups.append(processes.start_up(arguments.rounds))
            else:
                rises += [processes.rises(directory, name, size) for size in arguments.states]
    parts = (
        (RACE_HEADER, lines),
        (processes.START_UP_HEADER, start_ups),
        (processes.MEMORY_HEADER, rises),
    )
    print(report.tables(*parts, setup=setup))


if __name__ == "__main__":
    main()
