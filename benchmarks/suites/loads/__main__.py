"""Measure mapped, shared, small and piecemeal loads of safetensors, and print ratios."""

import operator
import sys
from collections.abc import Sequence

from benchmarks.harness import options, report
from benchmarks.harness.timing import Spread
from benchmarks.suites.loads.races import Line, Races
from tensorferry._native import parse_size

ROWS = {
    "mmap": Races.mapped,
    "ranks": Races.ranks,
    "small-files": Races.small_files,
    "slices": Races.slices,
    "in-turn": Races.in_turn,
    "checksums": Races.checksums,
}
HEADER = ["Work", "Ours", "Beside", "Its figure", "Ratio"]
_FULL_SIZE = 10**9


def cells(line: Line) -> list[str]:
    ours, other = (Spread.of(each).median for each in (line.ours, line.others))
    ratio = Spread.of(map(operator.truediv, line.ours, line.others))
    digits = int(min(ours, other) < 100)
    return [line.work, f"{ours:,.{digits}f}", line.other, f"{other:,.{digits}f}", f"{ratio:.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.loads", __doc__, rounds=7)
    parser.add_argument("--size", type=parse_size, default=_FULL_SIZE, help="default: 1 GB")
    options.add_rows(parser, list(ROWS))
    arguments = parser.parse_args(argv)
    if not arguments.size:
        parser.error("--size must be at least 1")
    lines: list[list[str]] = []
    with options.direct_scratch(arguments.dir) as directory:
        setup = {
            "Figures": f"median (lowest-highest) of {arguments.rounds} rounds after a warm-up",
            **report.machine(directory, ["tensorferry", "torch", "safetensors"]),
        }
        races = Races(directory, arguments.size, arguments.rounds, arguments.size / _FULL_SIZE)
        for name in dict.fromkeys(name for names in arguments.rows for name in names):
            print(f"measuring: {name}", file=sys.stderr)
            lines += map(cells, ROWS[name](races))
    print(report.tables((HEADER, lines), setup=setup))


if __name__ == "__main__":
    main()
