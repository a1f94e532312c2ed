"""Measure what tensorferry costs a program that is not using it."""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

import tensorferry as ferry
from benchmarks.harness import disk, options, report

IMPORT = "import time; t = time.perf_counter(); import tensorferry; print(time.perf_counter() - t)"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = options.parser("benchmarks.suites.rest", __doc__, rounds=21).parse_args(argv)
    runs = (
        subprocess.check_output([sys.executable, "-c", IMPORT]) for _ in range(arguments.rounds)
    )
    import_ms = 1e3 * statistics.median(map(float, runs))
    with disk.scratch_directory(arguments.dir) as directory:
        ferry.write(directory / "file", bytes(64 << 20))
    time.sleep(0.5)
    others_before = time.process_time() - time.thread_time()
    time.sleep(arguments.rounds / 10)
    idle_ms = 1e3 * abs(time.process_time() - time.thread_time() - others_before)
    rows = [
        ["import tensorferry", f"{import_ms:.1f}"],
        [f"Workers' CPU in {arguments.rounds / 10} idle seconds", f"{idle_ms:.1f}"],
    ]
    print(report.table(["At rest", "ms"], rows))


if __name__ == "__main__":
    main()
