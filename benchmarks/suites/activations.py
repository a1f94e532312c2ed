"""A transformer's forward and backward pass, with its activations in memory and on disk."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.harness import disk, memory, options, report, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.tasks import WrongBytesError
from tensorferry.torch import offload_activations

HEADER = ["Activations", "Seconds a step", "Speed", "Peak MiB", "Memory", "MiB written"]
_HEAD_WIDTH = 64
_SEQUENCE = 256
Context = Callable[[], AbstractContextManager[object]]


class Job(NamedTuple):
    layers: int
    width: int
    sequences: int
    memory_limit: str


class Model:
    """Its layers share their weights. That changes no work, and keeps the benchmark small."""

    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        heads, hidden = job.width // _HEAD_WIDTH, 4 * job.width
        self._layer = nn.TransformerEncoderLayer(
            job.width, heads, hidden, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self._depth = job.layers
        self._batch = torch.randn(job.sequences, _SEQUENCE, job.width)

    def step(self, context: Context, layers: int | None = None) -> None:
        self._layer.zero_grad(set_to_none=False)
        with context():
            values = self._batch
            for _ in range(layers or self._depth):
                values = self._layer(values)
            loss = values.square().mean()
        loss.backward()

    def gradients(self) -> torch.Tensor:
        grads = [each.grad for each in self._layer.parameters()]
        return torch.cat([each.flatten() for each in grads if each is not None])
