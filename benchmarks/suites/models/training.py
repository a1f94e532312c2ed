"""Whole steps of fine-tuning a generated Llama from disk, beside DeepSpeed's ZeRO-Infinity."""

import argparse
import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders import deepnvme, models
from benchmarks.contenders.zero_infinity import ZeroInfinity
from benchmarks.harness import disk, generated_models, memory, options, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender
from tensorferry._native import parse_size
from tensorferry.optim import AdamW
from tensorferry.transformers import from_pretrained

LEARNING_RATE, MAX_NORM = 1e-5, 1.0
OPTIMIZER_LIMIT = 256 * MIB
STATE_DTYPES = ("float32", "int8")
DEEPSPEED, IN_MEMORY = "DeepSpeed, all on NVMe", "All in memory"
Step = Callable[[torch.Tensor], float]


def plain_step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def streamed(folder: Path, memory_limit: int, state_dtype: str) -> Step:
    model = from_pretrained(folder, memory_limit=memory_limit, swap_dir=folder)
    optimizer = AdamW(
        model.parameters(),
        LEARNING_RATE,
        swap_dir=folder,
        memory_limit=OPTIMIZER_LIMIT,
        state_dtype=state_dtype,
    )
    return functools.partial(plain_step, model, optimizer)


def in_memory(folder: Path) -> Step:
    """With bfloat16 state and no masters, which is less work than the others do."""
    model = models.resident(folder)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    return functools.partial(plain_step, model, optimizer)


def batch(number: int, tokens: int) -> torch.Tensor:
    return torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(number))


def _moved() -> list[int]:
    return [memory.proc_number("/proc/self/io", key) for key in ("read_bytes", "write_bytes")]


class Training:
    """Each turn is one step, with its loss and the bytes that the kernel counted for it."""

    def __init__(self, step: Step, folder: Path, tokens: int) -> None:
        self._step, self._folder, self._tokens = step, folder, tokens
        self.losses: list[float] = []
        self.moved: list[list[int]] = []

    def turn(self) -> None:
        before = _moved()
        self.losses.append(self._step(batch(len(self.losses), self._tokens)))
        disk.fsync(self._folder / "config.json")  # Empties the drive's cache.
        self.moved.append([now - then for now, then in zip(_moved(), before, strict=True)])

    def bytes_per_parameter(self, size: int) -> list[float]:
        """Read and written in a step, after the first."""
        return [statistics.median(each) / (size / 2) for each in zip(*self.moved[1:], strict=True)]


def race(folder: Path, size: int, arguments: argparse.Namespace) -> str:
    steps = {
        f"tensorferry, {name} state": streamed(folder, arguments.memory_limit, name)
        for name in STATE_DTYPES
    }
    if "memory" in arguments.peers:
        steps[IN_MEMORY] = in_memory(folder)
    if "deepspeed" in arguments.peers:
        model = models.resident(folder)
        steps[DEEPSPEED] = ZeroInfinity(model, folder, lr=LEARNING_RATE, max_norm=MAX_NORM).step
    runs = {name: Training(step, folder, arguments.tokens) for name, step in steps.items()}
    contenders = {name: Contender(run.turn) for name, run in runs.items()}
    samples = timing.interleave(contenders, rounds=arguments.rounds)

    rows, last = [], list(runs)[-1]
    for name, run in runs.items():
        pairs = zip(run.losses, runs[last].losses, strict=True)
        if not all(math.isclose(*pair, rel_tol=0.02) for pair in pairs):
            raise WrongBytesError(f"the losses differ: {run.losses} and {runs[last].losses}")
        moved = run.bytes_per_parameter(size)
        ratio = timing.speed_ratio(samples[name], samples[last])
        figures = [f"{timing.seconds(samples[name]):.2f}", f"{ratio:.2f}"]
        rows.append([name, *figures, *(f"{each:.1f}" for each in moved)])
    return report.table(["", "Seconds a step", "Speed / the last", "Read", "Written"], rows)


def peak_growth(folder: Path, tiny: Path, memory_limit: int, tokens: int) -> int:
    """Through loading, two steps and saving."""
    transformers.logging.disable_progress_bar()
    in_memory(tiny)(batch(0, tokens))  # torch and transformers import much on first use.
    memory.forget_freed()
    before = memory.resident()
    memory.reset_peak()
    model = from_pretrained(folder, memory_limit=memory_limit, swap_dir=folder)
    optimizer = AdamW(model.parameters(), swap_dir=folder, memory_limit=OPTIMIZER_LIMIT)
    for number in range(2):
        plain_step(model, optimizer, batch(number, tokens))
    model.save_pretrained(folder / "tuned")
    return memory.peak() - before


def footprint(folder: Path, arguments: argparse.Namespace) -> str:
    generated_models.write(generated_models.llama(1), tiny := folder / "tiny")
    limit = arguments.memory_limit
    growth = memory.in_fresh_process(peak_growth, folder, tiny, limit, arguments.tokens)
    row = [f"{nbytes / MIB:,.0f} MiB" for nbytes in (limit, OPTIMIZER_LIMIT, growth)]
    return report.table(["The model's limit", "The optimizer's", "Peak growth"], [row])


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.models.training", __doc__, rounds=3)
    add = parser.add_argument
    add("--size", type=parse_size, default=1040 * 10**6, help="of the weights (default: 1.04 GB)")
    add("--memory-limit", type=parse_size, help="the model's (default: a quarter of its size)")
    add("--tokens", type=options.count, default=4, help="a step (default: 4)")
    add("--memory", action="store_true", help="measure memory instead")
    options.add_peers(parser, {"memory": True, "deepspeed": deepnvme.version()})
    arguments = parser.parse_args(argv)
    arguments.memory_limit = arguments.memory_limit or arguments.size // 4
    transformers.logging.disable_progress_bar()

    with options.direct_scratch(arguments.dir) as folder:
        on_disk, needed = (9, 1) if arguments.memory else (22, 9)
        if not memory.fits(
            folder, on_disk=on_disk * arguments.size, in_memory=needed * arguments.size
        ):
            print(memory.DOES_NOT_FIT)
            return
        size = generated_models.write(generated_models.llama(arguments.size), folder)
        with contextlib.redirect_stdout(sys.stderr):
            table = (
                footprint(folder, arguments) if arguments.memory else race(folder, size, arguments)
            )
    print(f"{table}\n\n{size / 2e9:.2f} billion parameters. Bytes are for each, and a step.")


if __name__ == "__main__":
    main()
