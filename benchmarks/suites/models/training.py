"""Whole steps of fine-tuning a generated Llama from disk, beside DeepSpeed's ZeRO-Infinity."""

import argparse
import contextlib
import functools
import math
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.contenders import deepnvme, models, same_kernels
from benchmarks.contenders.traffic import Traffic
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
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
OURS = {f"tensorferry, {name} state": name for name in ("float32", "int8")}
DEEPSPEED, IN_MEMORY = "DeepSpeed, all on NVMe", "All in memory"
PEERS = {"memory": IN_MEMORY, "deepspeed": DEEPSPEED}
BYTES_ALONE, FLOOR = "The float32 step's bytes alone", "In memory, beside those bytes"
# By the size of a weight: what a step with float32 state reads and writes for each.
MOVED = {2: (16, 14), 4: (21, 16)}
Step = Callable[[torch.Tensor], float]
Wait = Callable[[], object]  # For what a step has left running.


def plain_step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def flush(folder: Path) -> None:
    """Empties the drive's cache. Each side does so once a step, while it is writing nothing."""
    disk.fsync(folder / "config.json")


def flushing(step: Step, folder: Path, tokens: torch.Tensor) -> float:
    loss = step(tokens)
    flush(folder)
    return loss


def streamed(folder: Path, memory_limit: int, state_dtype: str) -> tuple[Step, Wait]:
    model = from_pretrained(folder, memory_limit=memory_limit, swap_dir=folder)
    optimizer = AdamW(
        model.parameters(),
        LEARNING_RATE,
        swap_dir=folder,
        memory_limit=OPTIMIZER_LIMIT,
        state_dtype=state_dtype,
    )
    optimizer.register_step_pre_hook(lambda *_: flush(folder))
    # A step without gradients only waits for the one before.
    return functools.partial(plain_step, model, optimizer), optimizer.step


def in_memory(model: Any) -> Step:
    """With state in the weights' dtype and no masters, which is less work than the others do."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    return functools.partial(plain_step, model, optimizer)


def beside(traffic: Traffic, step: Step, tokens: torch.Tensor) -> float:
    with ThreadPoolExecutor(1) as thread:
        moving = thread.submit(traffic.run)
        loss = step(tokens)
        moving.result()
    return loss


def peer_model(folder: Path, arguments: argparse.Namespace) -> Any:
    model = models.resident(folder)
    if arguments.same_kernels:
        same_kernels.widen_backward(model)
    return model


def generate(folder: Path, size: int, dtype: torch.dtype) -> int:
    """Return the size of the weights."""
    narrow = generated_models.DTYPE
    config = generated_models.llama(size // dtype.itemsize * narrow.itemsize)
    count = generated_models.write(config, folder) // narrow.itemsize
    if dtype != narrow:
        models.resident(folder).to(dtype).save_pretrained(folder)
    return count * dtype.itemsize


def batch(number: int, tokens: int) -> torch.Tensor:
    return torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(number))


def _moved() -> list[int]:
    return [memory.proc_number("/proc/self/io", key) for key in ("read_bytes", "write_bytes")]


class Training:
    """A turn times steps in the middle of a run.

    With a `wait`, a turn starts with two steps that are not timed. The first warms each side up,
    update and all. Our update runs under the next step, so the second one's is timed. That stands
    for the last one's, which ends before the next turn.
    """

    def __init__(self, step: Step, tokens: int, steps: int = 1, wait: Wait | None = None) -> None:
        self._step, self._wait = step, wait
        self._tokens, self._steps = tokens, steps
        self.losses: list[float] = []
        self.moved: list[list[float]] = []  # For a step of each turn, as the kernel counts bytes.
        self.contender = Contender(self._run, self._prepare, self._finish)

    def _take_step(self) -> None:
        self.losses.append(self._step(batch(len(self.losses), self._tokens)))

    def _prepare(self) -> None:
        self._before, self._first = _moved(), len(self.losses)
        for _ in range(2 if self._wait else 0):
            self._take_step()

    def _run(self) -> None:
        for _ in range(self._steps):
            self._take_step()

    def _finish(self) -> None:
        if self._wait:
            self._wait()
        steps, both = len(self.losses) - self._first, zip(_moved(), self._before, strict=True)
        self.moved.append([(now - then) / steps for now, then in both])

    def bytes_per_parameter(self, size: int, itemsize: int = 2) -> list[float]:
        """Read and written in a step, after the first turn."""
        turns = zip(*self.moved[1:], strict=True)
        return [statistics.median(each) / (size / itemsize) for each in turns]


class Outcome(NamedTuple):
    losses: list[float]
    moved: list[float]  # Read and written, for each parameter and step.


_run: Training  # In a contender's process.


def _traffic(path: Path, size: int, arguments: argparse.Namespace) -> Traffic:
    itemsize = DTYPES[arguments.dtype].itemsize
    return Traffic(path, *(size // itemsize * each for each in MOVED[itemsize]))


def _set_up(name: str, folder: Path, size: int, arguments: argparse.Namespace) -> None:
    global _run
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()
    wait: Wait = timing.nothing
    if name == IN_MEMORY:
        step = in_memory(peer_model(folder, arguments))
    elif name == FLOOR:
        traffic = _traffic(folder / "beside", size, arguments)
        step = functools.partial(beside, traffic, in_memory(peer_model(folder, arguments)))
    elif name == DEEPSPEED:
        model = peer_model(folder, arguments)
        engine = ZeroInfinity(model, folder, lr=LEARNING_RATE, max_norm=MAX_NORM)
        step = functools.partial(flushing, engine.step, folder)
    else:
        step, wait = streamed(folder, arguments.memory_limit, OURS[name])
    _run = Training(step, arguments.tokens, arguments.steps, wait)


def _take(part: str) -> timing.Sample:
    return timing.timed(getattr(_run.contender, part))


def _outcome(size: int, itemsize: int) -> Outcome:
    return Outcome(_run.losses, _run.bytes_per_parameter(size, itemsize))


def _contender_in(process: ProcessPoolExecutor) -> Contender:
    def take(part: str) -> timing.Sample:
        return process.submit(_take, part).result()

    return Contender(*(functools.partial(take, part) for part in ("run", "prepare", "finish")))


def race(folder: Path, size: int, arguments: argparse.Namespace) -> str:
    """Each side has a process, so that none finds the heap or torch as another left them."""
    peers = [name for key, name in PEERS.items() if key in arguments.peers]
    ours = [name for name, state in OURS.items() if arguments.state in (None, state)]
    names = [*ours, *[FLOOR] * arguments.floor, *peers]
    spawn, itemsize = multiprocessing.get_context("spawn"), DTYPES[arguments.dtype].itemsize
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, process in processes.items():
            process.submit(_set_up, name, folder, size, arguments).result()
        contenders = {name: _contender_in(process) for name, process in processes.items()}
        if arguments.floor:
            contenders[BYTES_ALONE] = Contender(_traffic(folder / "alone", size, arguments).run)
        samples = timing.interleave(contenders, rounds=arguments.rounds)
        outcomes = [each.submit(_outcome, size, itemsize).result() for each in processes.values()]

    rows, expected = [], outcomes[-1].losses
    for name, (losses, moved) in zip(names, outcomes, strict=True):
        if not all(math.isclose(*two, rel_tol=0.02) for two in zip(losses, expected, strict=True)):
            raise WrongBytesError(f"the losses differ: {losses} and {expected}")
        ratio = timing.speed_ratio(samples[name], samples[names[-1]])
        figures = [f"{timing.seconds(samples[name], 1 / arguments.steps):.2f}", f"{ratio:.2f}"]
        rows.append([name, *figures, *(f"{each:.1f}" for each in moved)])
    if arguments.floor:
        rows.append([BYTES_ALONE, f"{timing.seconds(samples[BYTES_ALONE]):.2f}", "", "", ""])
    return report.table(["", "Seconds a step", "Speed / the last", "Read", "Written"], rows)


def peak_growth(folder: Path, tiny: Path, memory_limit: int, tokens: int) -> int:
    """Through loading, two steps and saving."""
    transformers.logging.disable_progress_bar()
    # torch and transformers import much on first use.
    in_memory(models.resident(tiny))(batch(0, tokens))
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
    add("--steps", type=options.count, default=1, help="timed in each turn (default: 1)")
    add("--dtype", choices=DTYPES, default="bfloat16", help="of the weights")
    add("--state", choices=OURS.values(), help="race only this one, with fewer files in use")
    add("--same-kernels", action="store_true", help="give the peers our backward's products")
    add("--floor", action="store_true", help="also move a step's bytes with none of its work")
    add("--memory", action="store_true", help="measure memory instead")
    options.add_peers(parser, {"memory": True, "deepspeed": deepnvme.version()})
    arguments = parser.parse_args(argv)
    arguments.memory_limit = arguments.memory_limit or arguments.size // 4
    transformers.logging.disable_progress_bar()

    with options.direct_scratch(arguments.dir) as folder:
        for_peers = 16 if "deepspeed" in arguments.peers else 9
        on_disk, needed = (9, 1) if arguments.memory else (22, for_peers)
        if arguments.floor:
            on_disk, needed = on_disk + 14, needed + 5
        if not memory.fits(
            folder, on_disk=on_disk * arguments.size, in_memory=needed * arguments.size
        ):
            print(memory.DOES_NOT_FIT)
            return
        size = generate(folder, arguments.size, dtype := DTYPES[arguments.dtype])
        with contextlib.redirect_stdout(sys.stderr):
            table = (
                footprint(folder, arguments) if arguments.memory else race(folder, size, arguments)
            )
    billions = size / dtype.itemsize / 1e9
    print(f"{table}\n\n{billions:.2f} billion parameters. Bytes are for each, and a step.")


if __name__ == "__main__":
    main()
