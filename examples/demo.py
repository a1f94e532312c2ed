"""Swap GPT-2's tensors to disk and back, check every byte, and compare with the drive's limit."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import tensorferry as ferry
from benchmarks.contenders.engine import paths_taken
from benchmarks.contenders.limit import Limit
from benchmarks.harness import buffers, disk, options, report, timing
from benchmarks.harness.tasks import Work, Workspace, WrongBytesError
from examples import gpt2, hub

Tensors = dict[str, torch.Tensor]


def end_to_end(tensors: Tensors) -> list[tuple[torch.Tensor, int]]:
    """Give each tensor a place in the file. There is no alignment to think about."""
    offsets = itertools.accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
    return list(zip(tensors.values(), offsets, strict=False))


def swap_out(engine: ferry.Engine, path: Path, tensors: Tensors) -> None:
    with ferry.File(path, "w", engine=engine) as file:
        file.write_many(end_to_end(tensors)).wait()
        file.sync()


def swap_in(engine: ferry.Engine, path: Path, tensors: Tensors) -> None:
    with ferry.File(path, "r", engine=engine) as file:
        file.read_many(end_to_end(tensors)).wait()


# That is all the swapping. The rest checks it and times it.


def raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def race(
    engine: ferry.Engine, limit: Limit, directory: Path, model: Tensors, rounds: int
) -> list[list[str]]:
    """Take turns with the limit, and return a line of the table for each direction."""
    path = directory / "swap"
    returned = {name: torch.empty_like(tensor) for name, tensor in model.items()}

    def spoil() -> None:
        for name, tensor in model.items():
            torch.bitwise_not(raw(tensor), out=raw(returned[name]))
        disk.drop_cache(path)

    def compare() -> None:
        for name, tensor in model.items():
            if not torch.equal(raw(tensor), raw(returned[name])):
                raise WrongBytesError(f"{name} came back different")

    out = timing.Contender(
        lambda: swap_out(engine, path, model), prepare=lambda: path.unlink(missing_ok=True)
    )
    back = timing.Contender(lambda: swap_in(engine, path, returned), spoil, compare)

    size = sum(tensor.nbytes for tensor in model.values())
    directions = [("Out, with fsync", Work.NEW_FILE, out), ("Back", Work.READ, back)]
    lines = []
    if not disk.takes_direct_io(directory):
        for label, _, ours in directions:
            alone = timing.interleave({"ours": ours}, rounds=rounds)["ours"]
            speed = timing.gb_per_s(alone, size).median
            lines.append([label, f"{speed:.2f} GB/s", "needs direct I/O", "-"])
        return lines

    workspace = Workspace(directory, -(-size // buffers.MIB) * buffers.MIB)
    bare = buffers.huge_buffer(workspace.size)
    buffers.fill(bare)
    for label, work, ours in directions:
        task = workspace.task(work)
        run = limit.plan(limit.best(workspace, task, bare), bare, task)
        samples = timing.interleave(
            {"ours": ours, "limit": workspace.contender(task, run, bare)},
            rounds=rounds,
            before_each=workspace.lead_in(task),
        )
        speed = timing.gb_per_s(samples["ours"], size).median
        most = timing.gb_per_s(samples["limit"], task.size).median
        lines.append([label, f"{speed:.2f} GB/s", f"{most:.2f} GB/s", f"{speed / most:.0%}"])
    return lines


def load_model() -> Tensors:
    print(f"Fetching {gpt2.MODEL} ...", flush=True)
    try:
        return gpt2.download()
    except hub.UnavailableError as error:
        print(f"Offline, it seems ({error}).\nUsing generated tensors of the same shapes.")
        return gpt2.generate()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = options.parser("examples.demo", __doc__, rounds=4).parse_args(argv)

    model = load_model()
    size = sum(tensor.nbytes for tensor in model.values())
    try:
        engine, limit = ferry.Engine(), Limit()
        with disk.scratch_directory(arguments.dir) as directory:
            file_system, _ = report.file_system(directory)
            print(f"Swapping {len(model)} ordinary torch tensors, {size / 1e6:.0f} MB,")
            print(f"to {directory.parent} ({file_system}) and back ...\n", flush=True)
            if file_system in ("tmpfs", "ramfs"):
                print("That directory is in memory. To measure a drive, pass --dir.\n")
            lines = race(engine, limit, directory, model, arguments.rounds)
    except (WrongBytesError, OSError, EOFError) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1

    print(report.table(["", "tensorferry", "The drive's limit", "Share"], lines))
    print(f"\nAll {size:,} bytes came back identical, every time.\n")
    print(f"Backend  {engine.backend}")
    print(f"Path     {paths_taken(engine)}")
    print("         (zero-copy and staged are direct I/O; cached is the page cache)")
    print(f"Limit    {limit.method}, on one aligned buffer")
    print(f"Figures  medians of {arguments.rounds} rounds, taken in turns with a cold cache")
    return 0


if __name__ == "__main__":
    sys.exit(main())
