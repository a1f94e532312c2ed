"""A ZeRO-3 step with its optimizer state on NVMe, on DeepNVMe and on tensorferry.

Run `python -m benchmarks.suites.deepspeed_step`. Swapping is the time that the step spends inside
calls to its `aio_handle`s.
"""

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.contenders import deepnvme, zero3
from benchmarks.contenders.deepnvme import Settings
from benchmarks.harness import disk, options, report, timing
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender, Sample, Spread
from benchmarks.suites.deepspeed_ops import UNTUNED, handle_types

TIMED_CALLS = ("async_pread", "async_pwrite", "sync_pread", "sync_pwrite", "wait")


class Training:
    """One model and its DeepSpeed engine, on one kind of handle."""

    def __init__(
        self, handle_type: Any, settings: Settings, folder: Path, arguments: argparse.Namespace
    ) -> None:
        import deepspeed

        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self._swap_seconds = 0.0
        width = arguments.width
        swap = {"device": "nvme", "nvme_path": str(folder), "buffer_count": 4}
        if arguments.pipelined:
            swap |= {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": 3,
                "sub_group_size": width * width,
                "reduce_bucket_size": width * width,
                "offload_optimizer": swap,
            },
            "aio": {
                "block_size": settings.block_size,
                "queue_depth": settings.depth,
                "intra_op_parallelism": settings.threads,
                "overlap_events": settings.overlap_events,
            },
        }
        torch.manual_seed(0)
        layers = (torch.nn.Linear(width, width, bias=False) for _ in range(arguments.layers))
        model = torch.nn.Sequential(*layers)
        self._batch = torch.randn(1, width).bfloat16()
        calls = {name: self._timed(getattr(handle_type, name)) for name in TIMED_CALLS}
        module = SimpleNamespace(aio_handle=type("TimedHandle", (handle_type,), calls))
        with mock.patch.object(
            deepspeed.ops.op_builder.AsyncIOBuilder, "load", return_value=module
        ):
            self._engine = deepspeed.initialize(
                model=model, model_parameters=model.parameters(), config=config
            )[0]
        self.step()  # The first step makes the optimizer's state.

    def _timed(self, call: Callable[..., int]) -> Callable[..., int]:
        def timed_call(*arguments: object) -> int:
            start = time.perf_counter()
            result = call(*arguments)
            self._swap_seconds += time.perf_counter() - start
            return result

        return timed_call

    def step(self) -> Sample:
        """Returns the time spent swapping."""
        self._swap_seconds, start = 0.0, time.perf_counter()
        loss = (self._engine(self._batch).float() - 1).square().mean()
        self._engine.backward(loss)
        self._engine.step()
        self.step_seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())
        return Sample(self._swap_seconds, 0)


def measure(directory: Path, arguments: argparse.Namespace) -> list[list[str]]:
    their_type, our_type = handle_types()
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it would be compiled.
    zero3.join_group_of_one(directory)
    deepspeed.init_distributed("gloo")
    settle = functools.partial(disk.settle, directory)
    candidates = {
        settings: Training(their_type, settings, directory / f"candidate-{index}", arguments)
        for index, settings in enumerate([UNTUNED, *deepnvme.SEQUENTIAL[1::2]])
    }
    best = timing.fastest(
        {settings: Contender(each.step) for settings, each in candidates.items()},
        before_each=settle,
    )
    # The winner itself goes on: its speed also depends on the pages that its buffers landed on.
    theirs = candidates[best]
    ours = Training(our_type, UNTUNED, directory / "ours", arguments)
    while len(ours.losses) < len(theirs.losses):
        ours.step()
    swaps = timing.interleave(
        {each: Contender(each.step) for each in (theirs, ours)},
        rounds=arguments.rounds,
        before_each=settle,
    )
    torch.distributed.destroy_process_group()
    if ours.losses != theirs.losses:
        raise WrongBytesError(f"the losses differ: {ours.losses} and {theirs.losses}")

    def row(name: str, their_times: list[float], our_times: list[float]) -> list[str]:
        ratio = Spread.of(our / their for our, their in zip(our_times, their_times, strict=True))
        medians = [f"{Spread.of(times).median * 1e3:.0f}" for times in (their_times, our_times)]
        return [name, *medians, f"{ratio:.2f}", str(best)]

    return [
        row("Swapping", *([sample.seconds for sample in swaps[each]] for each in (theirs, ours))),
        row("Whole step", *(each.step_seconds[-arguments.rounds :] for each in (theirs, ours))),
    ]


def main() -> None:
    parser = options.parser("benchmarks.suites.deepspeed_step", __doc__, rounds=7)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--pipelined", action="store_true")
    arguments = parser.parse_args()
    with disk.scratch_directory(arguments.dir) as directory, contextlib.redirect_stdout(sys.stderr):
        rows = measure(directory, arguments)
    header = ["ZeRO-3", "DeepNVMe, ms", "tensorferry, ms", "Ratio of times", "Its settings"]
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
