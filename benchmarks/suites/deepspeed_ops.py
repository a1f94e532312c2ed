"""tensorferry against DeepNVMe, both through DeepSpeed's `aio_handle`.

Run `python -m benchmarks.suites.deepspeed_ops`. Neither side syncs, because that API never does.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import tensorferry.deepspeed
from benchmarks.contenders import deepnvme
from benchmarks.contenders.deepnvme import Settings
from benchmarks.harness import buffers, disk, options, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import PIECE, Task, Work, Workspace
from benchmarks.harness.timing import Contender

# What DeepSpeed uses when a job's config has no "aio" section. Our side is not tuned.
UNTUNED = Settings(MIB, 8, 1)

CASES = {
    "pinned-read": (Work.READ, True),
    "pinned-overwrite": (Work.OVERWRITE, True),
    "pinned-new-file": (Work.NEW_FILE, True),
    "ordinary-read": (Work.READ, False),
    "ordinary-overwrite": (Work.OVERWRITE, False),
    "ordinary-new-file": (Work.NEW_FILE, False),
    "small-reads": (Work.SCATTERED, True),
    "small-files": (Work.SCATTERED, True),
}

FIRST_USE = """
import sys, time, torch, deepspeed
start = time.perf_counter()
import tensorferry.deepspeed
tensorferry.deepspeed.install()
handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle()
tensor = handle.new_cpu_locked_tensor(1 << 20, torch.empty(0))
assert handle.sync_pwrite(tensor, sys.argv[1]) == handle.sync_pread(tensor, sys.argv[1]) == 1
print(time.perf_counter() - start)
"""


@functools.cache
def handle_types() -> tuple[Any, Any]:
    """DeepNVMe's `aio_handle` and ours, each as DeepSpeed's builder hands it out."""
    if "TENSORFERRY_DEEPSPEED" in os.environ:
        sys.exit("unset TENSORFERRY_DEEPSPEED: this needs DeepSpeed's own ops too")
    theirs = type(deepnvme.handle(UNTUNED))
    tensorferry.deepspeed.install()
    from deepspeed.ops.op_builder import AsyncIOBuilder

    return theirs, AsyncIOBuilder().load().aio_handle


def split_into_files(task: Task) -> None:
    """Give each piece a file of its own, as DeepSpeed's swappers do."""
    piece = buffers.huge_buffer(PIECE)
    with disk.opened(task.path, os.O_RDONLY | os.O_DIRECT) as source:
        for offset in task.offsets:
            os.preadv(source, [piece.data], offset)
            flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
            with disk.opened(Path(f"{task.path}-{offset}"), flags) as fd:
                os.write(fd, piece.data)


def race(workspace: Workspace, case: str, rounds: int) -> list[str]:
    work, is_pinned = CASES[case]
    task = workspace.task(work)
    plan = functools.partial(deepnvme.transfer, one_file=case != "small-files")
    if case == "small-files":
        split_into_files(task)

    ours = handle_types()[1](UNTUNED.block_size, UNTUNED.depth, False, True, UNTUNED.threads)
    owners = {"DeepNVMe": deepnvme.handle(UNTUNED), "tensorferry": ours}
    ordinary = torch.empty(task.size, dtype=torch.uint8)
    tensors = {
        side: owner.new_cpu_locked_tensor(task.size, ordinary) if is_pinned else ordinary
        for side, owner in owners.items()
    }
    buffers.fill(tensors["DeepNVMe"].numpy())
    best = deepnvme.best(
        workspace, task, lambda each, part: plan(deepnvme.handle(each), tensors["DeepNVMe"], part)
    )
    owners["DeepNVMe"] = deepnvme.handle(best)
    contenders: dict[str, Contender] = {
        side: workspace.contender(task, plan(owner, tensors[side], task), tensors[side].numpy())
        for side, owner in owners.items()
    }
    samples = timing.interleave(contenders, rounds=rounds, before_each=workspace.lead_in(task))
    for side, owner in owners.items():
        owner.free_cpu_locked_tensor(tensors[side])

    ratio = timing.speed_ratio(samples["tensorferry"], samples["DeepNVMe"])
    speeds = [f"{timing.gb_per_s(samples[side], task.size).median:.2f}" for side in owners]
    return [case, *speeds, f"{ratio:.2f}", str(best)]


def first_use(directory: Path) -> float:
    """Seconds from `import tensorferry` to a round trip, with no compiler and no cache."""
    variables = {"DS_ACCELERATOR": "cpu", "PATH": "", "HOME": str(directory)}
    command = [sys.executable, "-c", FIRST_USE, str(directory / "first-use")]
    child = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE)
    return float(child.stdout.split()[-1])


def main() -> None:
    parser = options.parser("benchmarks.suites.deepspeed_ops", __doc__, rounds=5)
    parser.add_argument("--mib", type=int, default=256, help="the size of each transfer")
    everything = [*CASES, "first-use"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    arguments = parser.parse_args()

    with disk.scratch_directory(arguments.dir) as directory:
        workspace = Workspace(directory, arguments.mib * MIB)
        rows = [race(workspace, case, arguments.rounds) for case in arguments.only if case in CASES]
        header = ["Work", "DeepNVMe, GB/s", "tensorferry, GB/s", "Ratio", "Its settings"]
        print(report.table(header, rows))
        if "first-use" in arguments.only:
            print(f"\nFirst use: {first_use(directory):.3f} s")
        setup = report.machine(directory, ["tensorferry", "deepspeed", "torch"])
        print("\n" + report.table(["Set-up", ""], list(setup.items())))


if __name__ == "__main__":
    main()
