"""One AdamW step on weights in memory, with each state_dtype."""

import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import disk, memory, options, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender, Spread
from tensorferry.optim import AdamW

STATE_DTYPES = ("float32", "bfloat16", "int8")
TENSOR_ELEMENTS = 4 << 20


def _moved() -> int:
    return sum(memory.proc_number("/proc/self/io", key) for key in ("read_bytes", "write_bytes"))


def measure(directory: Path, dtype: torch.dtype, tensors: int, rounds: int) -> Iterator[list[str]]:
    torch.manual_seed(0)
    gradient = torch.randn(TENSOR_ELEMENTS).to(dtype)
    gradients = [gradient.clone() for _ in range(tensors)]
    marker = directory / "marker"
    marker.touch()
    moved: dict[str, int] = {}

    def step(name: str, optimizer: AdamW) -> None:
        before = _moved()
        optimizer.step()
        disk.fsync(marker)  # Empties the drive's cache.
        moved[name] = _moved() - before

    contenders, models = {}, {}
    for name in STATE_DTYPES:
        models[name] = [torch.zeros_like(each, requires_grad=True) for each in gradients]
        for param, each in zip(models[name], gradients, strict=True):
            param.grad = each
        optimizer = AdamW(models[name], swap_dir=directory, state_dtype=name)
        contenders[name] = Contender(functools.partial(step, name, optimizer))
    lead_in = disk.LeadIn(directory, 128 * MIB)
    samples = timing.interleave(contenders, rounds=rounds, before_each=lead_in.for_writes)
    for name, turns in samples.items():
        ours, exact = models[name][-1].float(), models["float32"][-1].float()
        if not (ours - exact).norm() < 0.1 * exact.norm():
            raise WrongBytesError(f"{name} and float32 state end with different weights")
        yield [
            str(dtype).removeprefix("torch."),
            name,
            f"{timing.seconds(turns):.2f}",
            f"{timing.speed_ratio(turns, samples['float32']):.2f}",
            f"{moved[name] / tensors / TENSOR_ELEMENTS:.1f}",
            f"{Spread.of(each.cpu_seconds for each in turns).median:.2f}",
        ]


def main() -> None:
    parser = options.parser("benchmarks.suites.optimizer.encodings", __doc__, rounds=5)
    text = "of 4 million parameters each (default: 32)"
    parser.add_argument("--tensors", type=options.count, default=32, help=text)
    arguments = parser.parse_args()
    with options.direct_scratch(arguments.dir) as directory:
        rows = [
            row
            for dtype in (torch.bfloat16, torch.float32)
            for row in measure(directory, dtype, arguments.tensors, arguments.rounds)
        ]
        header = [
            "Weights",
            "State",
            "Seconds a step",
            "Speed / float32",
            "Bytes each",
            "CPU seconds",
        ]
        print(report.tables((header, rows), setup=report.machine(directory, ["torch"])))


if __name__ == "__main__":
    main()
