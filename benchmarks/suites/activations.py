"""A transformer's forward and backward pass, with its activations in memory and on disk."""

import contextlib
import copy
import multiprocessing
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.harness import disk, memory, options, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from tensorferry.torch import offload_activations

HEADER = ["Width", "Seconds in memory", "Speed", "MiB in memory", "MiB", "Memory", "MiB written"]
_WIDTHS = [2048]
_HEAD_WIDTH = 64
_SEQUENCE = 256


class Job(NamedTuple):
    width: int
    layers: int
    tokens: int
    memory_limit: str
    swap_dir: Path | None = None  # Without one, the activations stay in memory.


class Outcome(NamedTuple):
    peak: int  # Beyond the weights and their gradients.
    written: int
    checksum: int


class Training:
    """Its layers' weights and gradients share their memory, so that any depth fits."""

    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        heads, hidden = job.width // _HEAD_WIDTH, 4 * job.width
        layer = nn.TransformerEncoderLayer(
            job.width, heads, hidden, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self._gradients = [torch.zeros_like(each) for each in layer.parameters()]
        self._model = nn.Sequential()
        for _ in range(job.layers):
            aliases = {id(each): nn.Parameter(each.data) for each in layer.parameters()}
            for alias, gradient in zip(aliases.values(), self._gradients, strict=True):
                alias.grad = gradient
            self._model.append(copy.deepcopy(layer, aliases))
        self._batch = torch.randn(max(job.tokens // _SEQUENCE, 1), _SEQUENCE, job.width)
        self._context: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if job.swap_dir:
            self._context = offload_activations(job.swap_dir, job.memory_limit)
        self._pass(self._batch[:1, :1])  # For whatever is imported on first use.
        memory.forget_freed()
        self._resident, self._written = memory.resident(), 0
        memory.reset_peak()

    def _pass(self, batch: torch.Tensor) -> None:
        with self._context:
            loss = self._model(batch).square().mean()
        loss.backward()

    def step(self) -> timing.Sample:
        self._written = memory.proc_number("/proc/self/io", "write_bytes")
        return timing.timed(partial(self._pass, self._batch))

    def outcome(self) -> Outcome:
        written = memory.proc_number("/proc/self/io", "write_bytes") - self._written
        checksum = 0
        for gradient in self._gradients:
            checksum = zlib.crc32(gradient.numpy().data, checksum)
        return Outcome(memory.peak() - self._resident, written, checksum)


_training = cache(Training)


def _step(job: Job) -> timing.Sample:
    return _training(job).step()


def _outcome(job: Job) -> Outcome:
    return _training(job).outcome()


def measure(job: Job, rounds: int) -> list[str]:
    """Each side has a process, so that neither finds the heap as the other left it."""
    plain, spawn = job._replace(swap_dir=None), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        processes = {plain: first, job: second}

        def step(side: Job) -> timing.Sample:
            return processes[side].submit(_step, side).result()

        contenders = {side: timing.Contender(partial(step, side)) for side in processes}
        samples = timing.interleave(contenders, rounds=rounds)
        theirs, ours = (each.submit(_outcome, side).result() for side, each in processes.items())
    if ours.checksum != theirs.checksum:
        raise WrongBytesError("the gradients differ")
    return [
        str(job.width),
        f"{timing.seconds(samples[plain]):.2f}",
        f"{timing.speed_ratio(samples[job], samples[plain]):.2f}",
        f"{theirs.peak / MIB:.0f}",
        f"{ours.peak / MIB:.0f}",
        f"{ours.peak / max(theirs.peak, 1):.2f}",
        f"{ours.written / MIB:.0f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.activations", __doc__, rounds=3)
    text = "of the models, in multiples of 64. A wider one computes more for each byte saved"
    parser.add_argument("--widths", nargs="+", type=options.count, default=_WIDTHS, help=text)
    parser.add_argument("--layers", type=options.count, default=8)
    text = "tokens times width, so that every model saves as much"
    parser.add_argument("--items", type=options.count, default=1 << 20, help=text)
    parser.add_argument("--memory-limit", default="48M")
    arguments = parser.parse_args(argv)
    with disk.scratch_directory(arguments.dir) as directory:
        jobs = [
            Job(each, arguments.layers, arguments.items // each, arguments.memory_limit, directory)
            for each in arguments.widths
        ]
        print(report.table(HEADER, [measure(job, arguments.rounds) for job in jobs]))


if __name__ == "__main__":
    main()
