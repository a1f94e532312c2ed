"""One AdamW step with its state on disk, beside the device's limit, fused AdamW and DeepSpeed."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.contenders import deepnvme, zero3
from benchmarks.contenders.limit import Limit, Settings
from benchmarks.harness import buffers, disk, memory, options, report, timing
from benchmarks.harness.buffers import GIB, MIB
from benchmarks.harness.tasks import Run, Task, Work, WrongBytesError
from benchmarks.harness.timing import Contender, Sample
from benchmarks.suites.optimizer import peak_memory
from tensorferry._native import parse_size
from tensorferry.optim import AdamW

LIMIT, OURS, FUSED, DEEPSPEED = "The device's limit", "tensorferry", "Fused, in memory", "DeepSpeed"
STATE_BYTES_PER_PARAMETER = 8
QUEUES = [Settings(MIB, 8), Settings(MIB, 32), Settings(4 * MIB, 4), Settings(4 * MIB, 16)]


def plan_limit(
    limit: Limit, path: Path, data: buffers.Bytes, settings: Settings, together: bool
) -> Run:
    """Read a file and overwrite it: first the one and then the other, or both at once."""
    if not together:
        read, write = (
            limit.plan(settings, data, Task(work, path, data.size))
            for work in (Work.READ, Work.OVERWRITE)
        )
        return lambda: (read(), write())

    half = data.size // 2

    def plan_half(work: Work, start: int) -> Run:
        offsets = tuple(range(start, start + half, settings.block_size))
        return limit.plan(settings, data[start : start + half], Task(work, path, half, offsets))

    phases = [(plan_half(Work.READ, at), plan_half(Work.OVERWRITE, half - at)) for at in (0, half)]

    def run() -> None:
        with ThreadPoolExecutor(2) as pool:
            for phase in phases:
                list(pool.map(lambda direction: direction(), phase))

    return run


def best_limit(path: Path, size: int) -> tuple[Run, str]:
    limit, data = Limit(), buffers.huge_buffer(size)
    buffers.fill(data)
    disk.write_direct(path, data)
    plan = functools.partial(plan_limit, limit, path)
    settings, together = timing.fastest(
        {
            (settings, together): Contender(plan(data[: 256 * MIB], settings, together))
            for settings in QUEUES
            for together in (False, True)
        },
        before_each=timing.nothing,
    )
    order = "reading while it writes" if together else "reading and then writing"
    return plan(data, settings, together), f"{limit.method}, {settings}, {order}"


def race(directory: Path, arguments: argparse.Namespace) -> tuple[dict[str, list[Sample]], str]:
    torch.manual_seed(0)
    elements = arguments.size // STATE_BYTES_PER_PARAMETER // arguments.tensors
    gradients = [torch.randn(elements) for _ in range(arguments.tensors)]

    def model() -> list[torch.Tensor]:
        params = [torch.ones(elements, requires_grad=True) for _ in gradients]
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        return params

    def flushed(step: Callable[[], object]) -> Run:
        """The limit's writes end with an fsync, so the others empty the drive's cache too."""

        def run() -> None:
            step()
            disk.fsync(directory / "limit")

        return run

    run, method = best_limit(directory / "limit", arguments.size)
    ours, theirs = model(), model()
    swapping = AdamW(ours, swap_dir=directory, memory_limit=arguments.memory_limit)
    contenders = {
        LIMIT: Contender(run),
        OURS: Contender(flushed(swapping.step)),
        FUSED: Contender(torch.optim.AdamW(theirs, fused=True).step),
    }
    results: dict[str, Callable[[], list[torch.Tensor]]] = {OURS: lambda: ours}
    if "deepspeed" in arguments.peers:
        zero = zero3.Zero3(gradients, directory)
        contenders[DEEPSPEED] = Contender(flushed(zero.step), prepare=zero.backward)
        results[DEEPSPEED] = zero.parameters

    lead_in = disk.LeadIn(directory, min(arguments.size, 128 * MIB))
    samples = timing.interleave(contenders, rounds=arguments.rounds, before_each=lead_in.for_writes)
    for name, params in results.items():
        for param, expected in zip(params(), theirs, strict=True):
            if not torch.allclose(param, expected, rtol=0, atol=1e-5):
                raise WrongBytesError(f"{name} and fused AdamW end with different parameters")
    return samples, method


def speed_table(samples: dict[str, list[Sample]], size: int) -> str:
    rows = [
        [
            name,
            f"{timing.seconds(turns):.2f}",
            f"{timing.speed_ratio(turns, samples[LIMIT]):.2f}",
            "-" if name == FUSED else f"{timing.gb_per_s(turns, 2 * size).median:.2f}",
            f"{timing.Spread.of(sample.cpu_seconds for sample in turns).median:.2f}",
        ]
        for name, turns in samples.items()
    ]
    return report.table(["", "Seconds a step", "Speed / limit", "GB/s", "CPU seconds"], rows)


def memory_table(directory: Path, sizes: Sequence[int], memory_limit: int) -> str:
    rows = []
    for size in sizes:
        usage = memory.in_fresh_process(peak_memory.two_steps, directory, size, memory_limit)
        in_mib = (size, memory_limit, *usage)
        rows.append([f"{nbytes / MIB:,.0f} MiB" for nbytes in in_mib])
    return report.table(["State", "memory_limit", "Peak growth", "Written a step"], rows)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = options.parser("benchmarks.suites.optimizer", __doc__, rounds=6)
    add = parser.add_argument
    add("--size", type=parse_size, default=2 * GIB, help="bytes of state (default: 2G)")
    add("--tensors", type=int, default=64, help="parameter tensors (default: 64)")
    add("--memory-limit", type=parse_size, default=256 * MIB, help="default: 256M")
    options.add_peers(parser, {"deepspeed": deepnvme.version()})
    add("--memory", nargs="+", type=parse_size, help="measure memory instead, at these sizes")
    arguments = parser.parse_args(argv)

    if any(size == 0 or size % (8 * MIB) for size in [arguments.size, *(arguments.memory or [])]):
        parser.error("sizes must be multiples of 8M")
    if arguments.tensors < 1 or arguments.size // STATE_BYTES_PER_PARAMETER % arguments.tensors:
        parser.error("--tensors must divide the number of parameters, which is --size / 8")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    with disk.scratch_directory(arguments.dir) as directory:
        if arguments.memory:
            print(memory_table(directory, arguments.memory, arguments.memory_limit))
        elif not disk.takes_direct_io(directory):
            print(f"{directory.parent} has no direct I/O, and so no limit", file=sys.stderr)
            return 1
        else:
            samples, method = race(directory, arguments)
            print(speed_table(samples, arguments.size))
            print(f"\nMedians (and ranges) of {arguments.rounds} rounds. Limit: {method}.")
        print()
        for name, value in report.machine(directory, ["torch", *arguments.peers]).items():
            print(f"{name}: {value}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
