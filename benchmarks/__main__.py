"""Run every benchmark, keep each one's tables under build/bench, and redraw the README's chart."""

import shlex
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.harness import chart, disk, options

RESULTS = disk.BUILD_DIRECTORY / "bench"
CHART = disk.BUILD_DIRECTORY.parent / "docs/speed.svg"
# A module and its arguments, or a program. Each is given the directory last.
BENCHMARKS = {
    "transfers": "-m benchmarks.suites.transfers --json {results}/transfers.json --dir",
    "sizes": "-m benchmarks.suites.sizes --dir",
    "rest": "-m benchmarks.suites.rest --dir",
    "array": "{build}/extras/benchmarks/simulated_array",
    "checkpoints": "-m benchmarks.suites.checkpoints --rows save-* load-* warm-* stall-* "
    "--json {results}/checkpoints.json --dir",
    "small-checkpoints": "-m benchmarks.suites.checkpoints --rows small-* --rounds 2 --dir",
    "checkpoint-memory": "-m benchmarks.suites.checkpoints --rows memory* --dir",
    "loads": "-m benchmarks.suites.loads --dir",
    "switch": "-m benchmarks.suites.switch --dir",
    "streaming": "-m benchmarks.suites.streaming --dir",
    "models": "-m benchmarks.suites.models --dir",
    "large-model": "-m benchmarks.suites.models --rows footprint --size 30000000000 --dir",
    "optimizer": "-m benchmarks.suites.optimizer --rounds 3 --dir",
    "encodings": "-m benchmarks.suites.optimizer.encodings --dir",
    "convergence": "-m benchmarks.suites.optimizer.convergence "
    "--chart {build}/../docs/state_dtypes.svg --dir",
    "training": "-m benchmarks.suites.models.training --dir",
    "lora": "-m benchmarks.suites.models.lora --dir",
    "training-memory": "-m benchmarks.suites.models.training --memory --dir",
    "store": "-m benchmarks.suites.swap store --dir",
    "offload": "-m benchmarks.suites.swap speed --dir",
    "activations": "-m benchmarks.suites.activations --dir",
    "deepspeed-ops": "-m benchmarks.suites.deepspeed_ops --dir",
    "deepspeed-step": "-m benchmarks.suites.deepspeed_step --dir",
    "gpu-overlap": "-m tests.gpu.overlap",
    "gpu": "-m benchmarks.suites.gpu --dir",
    "tuning": "-m benchmarks.suites.tuning --dir",
    "scale": "-m benchmarks.suites.scale --dir",
}


def command(name: str, directory: object) -> list[str]:
    places = {"results": RESULTS, "build": disk.BUILD_DIRECTORY}
    words = [word.format(**places) for word in shlex.split(BENCHMARKS[name])]
    return [*([sys.executable] if words[0] == "-m" else []), *words, str(directory)]


def has_gpu() -> bool:
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = options.parser("benchmarks", __doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args(argv)
    RESULTS.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.only:
        print(f"\n## {name}\n", flush=True)
        if name == "gpu" and not has_gpu():
            print("Not run: torch finds no GPU.")
            continue
        directory = arguments.dir or disk.BUILD_DIRECTORY
        done = subprocess.run(command(name, directory), stdout=subprocess.PIPE, text=True)
        print(done.stdout, end="", flush=True)
        if done.returncode:
            failed.append(name)
        else:
            (RESULTS / f"{name}.md").write_text(done.stdout)

    sources = ("transfers", "checkpoints")
    is_new = any(name in arguments.only and name not in failed for name in sources)
    if is_new and all((RESULTS / f"{name}.json").exists() for name in sources):
        chart.draw(chart.rows(RESULTS), CHART)
        print(f"\nRedrew {CHART}")
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
