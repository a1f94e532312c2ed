"""Run a generated Llama in less memory than it takes, beside accelerate, and print ratios."""

import gc
import sys
from collections.abc import Sequence

import transformers

from benchmarks.contenders.limit import Limit
from benchmarks.harness import generated_models, memory, options, report
from benchmarks.suites.models import footprint, races
from benchmarks.suites.models.races import Races
from tensorferry._native import parse_size

RACES = {
    "tokens": Races.tokens,
    "compute-bound": Races.compute_bound,
    "fitting": Races.fitting,
    "experts": Races.experts,
}
PACKAGES = ["tensorferry", "torch", "transformers", "accelerate"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.models", __doc__, rounds=5)
    parser.add_argument("--size", type=parse_size, default=4 * 10**9, help="default: 4 GB")
    parser.add_argument("--memory-limit", type=parse_size, default=2**30, help="default: 1 GiB")
    options.add_rows(parser, [*RACES, "footprint"])
    arguments = parser.parse_args(argv)
    rows = dict.fromkeys(name for names in arguments.rows for name in names)
    transformers.logging.disable_progress_bar()

    lines, footprints = [], []
    with options.direct_scratch(arguments.dir) as folder:
        on_disk = arguments.size * (3 if "experts" in rows else 2) // 2
        has_resident = rows.keys() - {"footprint"}
        in_memory = 2 * (arguments.memory_limit + (arguments.size if has_resident else 0))
        if not memory.fits(folder, on_disk=on_disk, in_memory=in_memory):
            print(memory.DOES_NOT_FIT)
            return
        setup = report.method(arguments.rounds, Limit().method) | report.machine(folder, PACKAGES)
        size = generated_models.write(generated_models.llama(arguments.size), folder)
        contest = Races(folder, size, arguments.memory_limit, arguments.rounds)
        for name in rows:
            print(f"measuring: {name}", file=sys.stderr)
            if name in RACES:
                lines += RACES[name](contest)
            else:
                footprints.append(footprint.line(folder, size, arguments.memory_limit))
            gc.collect()
    print(report.tables((races.HEADER, lines), (footprint.HEADER, footprints), setup=setup))


if __name__ == "__main__":
    main()
