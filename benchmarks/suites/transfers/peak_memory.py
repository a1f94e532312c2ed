"""Peak memory beyond the tensor, while an ordinary tensor goes to disk and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorferry as ferry
from benchmarks.contenders import deepnvme, engine
from benchmarks.harness import buffers
from benchmarks.harness.memory import peak_during, resident
from benchmarks.harness.tasks import Task, Work, WrongBytesError


def extra_bytes(path: Path, size: int, knobs: Mapping[str, Any] | None) -> int:
    """Measure an engine with these knobs or, given none at all, DeepNVMe."""
    tensor = torch.empty(size, dtype=torch.uint8)
    data = tensor.numpy()
    buffers.fill(data)
    expected = _sums(data)
    if knobs is None:
        deepnvme.pinned(buffers.PAGE)  # loads its code, which is not to be counted

    before = resident()
    tasks = [Task(work, path, size) for work in (Work.NEW_FILE, Work.READ)]
    if knobs is None:
        write, read = (deepnvme.plan(tensor, deepnvme.SEQUENTIAL[0], task) for task in tasks)
    else:
        ours = ferry.Engine(**knobs)
        write, read = (engine.plan(ours, tensor, task) for task in tasks)
    writing = peak_during(write)
    data.fill(0)
    peak = max(writing, peak_during(read))

    path.unlink()
    if not np.array_equal(_sums(data), expected):
        raise WrongBytesError(f"the tensor changed on its way through {path}")
    return peak - before


def _sums(data: buffers.Bytes) -> Any:
    """A sum per MiB, since there may be no room for a second copy."""
    return data.view(np.uint64).reshape(-1, buffers.MIB // 8).sum(axis=1)
