"""One kind of work, done in turns by the limit, fio, tensorferry and DeepNVMe."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import tensorferry as ferry
from benchmarks.contenders import deepnvme, engine, fio
from benchmarks.contenders.limit import Limit
from benchmarks.harness import buffers, timing
from benchmarks.harness.tasks import Run, Work, Workspace
from benchmarks.harness.timing import Sample

# The two kinds of memory: the one that each library hands out, and an ordinary torch tensor.
BUFFER = "buffer"
TENSOR = "tensor"


@dataclass
class Result:
    """Keyed by "limit", "fio", or a library and its memory, such as "tensorferry buffer"."""

    size: int
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)


class Race:
    def __init__(
        self, workspace: Workspace, limit: Limit, peers: Collection[str], knobs: Mapping[str, Any]
    ) -> None:
        self._workspace = workspace
        self._limit = limit
        self._peers = peers
        self._knobs = knobs
        self._bare = buffers.huge_buffer(workspace.size)
        self._buffer = ferry.empty(workspace.size)
        self._tensor = torch.empty(workspace.size, dtype=torch.uint8)

    @functools.cached_property
    def _pinned(self) -> torch.Tensor:
        return deepnvme.pinned(self._workspace.size)

    def run(self, work: Work, kinds: Collection[str], rounds: int) -> Result:
        workspace = self._workspace
        task = workspace.task(work)
        result = Result(task.size)
        contenders: dict[str, timing.Contender] = {}

        def enter(name: str, run: Run, memory: buffers.Bytes | None, settings: object) -> None:
            contenders[name] = workspace.contender(task, run, memory)
            result.settings[name] = str(settings)

        buffers.fill(self._bare)
        best = self._limit.best(workspace, task, self._bare)
        enter("limit", self._limit.plan(best, self._bare, task), self._bare, best)
        if "fio" in self._peers:
            enter("fio", fio.plan(best, task, uring=self._limit.uses_uring), None, best)

        # An engine for each kind of memory, so that its statistics tell that kind's path.
        engines = {kind: ferry.Engine(**self._knobs) for kind in kinds}
        for kind, ours in engines.items():
            memory = self._buffer if kind == BUFFER else self._tensor
            enter(f"tensorferry {kind}", engine.plan(ours, memory, task), _bytes(memory), "")
            if "deepnvme" in self._peers:
                tensor = self._pinned if kind == BUFFER else self._tensor
                buffers.fill(tensor.numpy())
                plan = functools.partial(deepnvme.plan, tensor)
                theirs = deepnvme.best(workspace, task, plan)
                enter(f"DeepNVMe {kind}", plan(theirs, task), tensor.numpy(), theirs)

        result.samples = timing.interleave(
            contenders, rounds=rounds, before_each=workspace.lead_in(task)
        )
        for kind, ours in engines.items():
            result.settings[f"tensorferry {kind}"] = f"{ours.backend}, {engine.paths_taken(ours)}"
        return result


def _bytes(memory: Any) -> buffers.Bytes:
    return memory.numpy() if isinstance(memory, torch.Tensor) else np.frombuffer(memory, np.uint8)
