"""Peak memory of TensorWriter and of convert, on a model that is never all in memory."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import tensorferry.__main__
from benchmarks.harness import disk, memory, options, report
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from tensorferry._native import parse_size

HEADER = ["Model", "`TensorWriter`, MiB", "`convert`, MiB"]
_LARGEST = 256 * MIB


def _shape(size: int) -> tuple[int, int]:
    """How many float32 tensors, and the items in each."""
    count = max(2, round(size / _LARGEST))
    return count, min(_LARGEST, size // count) // 4


def write(path: Path, size: int) -> int:
    """The growth beyond the one tensor that exists at a time."""
    import torch  # Not in the process that converts, which does without.

    from tensorferry.torch import TensorWriter

    count, items = _shape(size)
    tensor = torch.ones(items)
    before = memory.resident()
    memory.reset_peak()
    with TensorWriter(path) as out:
        for index in range(count):
            out.add(str(index), tensor.fill_(index % 256))
    return memory.peak() - before


def convert(source: Path, destination: Path, size: int) -> int:
    """The peak of the whole process, which holds no tensor."""
    shards = ["--max-shard-size", str(size // 4)]
    with contextlib.redirect_stdout(sys.stderr):
        status = tensorferry.__main__.main(
            ["convert", str(source), str(destination), "--dtype", "bfloat16", *shards]
        )
    if status:
        raise RuntimeError(f"convert ended with status {status}")
    return memory.peak()


def check(folder: Path, size: int) -> None:
    from tensorferry.torch import safe_open

    count, items = _shape(size)
    with safe_open(folder) as file:
        for index in range(count):
            tensor = file.get_tensor(str(index))
            if tensor.nbytes != 2 * items or not tensor.eq(index % 256).all():
                raise WrongBytesError(f"tensor {index} changed on its way to {folder}")


def measure(parent: Path | None, size: int) -> list[str]:
    label = f"{size / 1e9:.3g} GB"
    with disk.scratch_directory(parent) as directory:
        if not memory.fits(directory, on_disk=2 * size, in_memory=2 * _LARGEST):
            return [label, memory.DOES_NOT_FIT, report.ABSENT]
        source, destination = directory / "model.safetensors", directory / "shards"
        peaks = [
            memory.in_fresh_process(write, source, size),
            memory.in_fresh_process(convert, source, destination, size),
        ]
        check(destination, size)
    return [label, *(f"{peak / MIB:.0f}" for peak in peaks)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.suites.streaming", __doc__)
    text = "of the models (default: 1 GB and 10 GB)"
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=[10**9, 10**10], help=text)
    arguments = parser.parse_args(argv)
    print(report.table(HEADER, [measure(arguments.dir, size) for size in arguments.sizes]))


if __name__ == "__main__":
    main()
