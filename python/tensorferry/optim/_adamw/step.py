"""One step of the pipeline. Weights that nobody can reach without waiting are left to a job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..._disk.job import Job
from ..._disk.storage import DiskStorage
from ..._disk.tensor import DiskTensor, view_of
from ..._io.window import Window
from .._on_disk import can_wait, lend, storages_of
from .bounce import Bounce, is_plain
from .pipeline import AMSGRAD, FLOAT_TYPES, Pipeline
from .prefetch import Prefetch

if TYPE_CHECKING:
    from ..._native import _Settings, _Update


class Update(NamedTuple):
    param: Tensor
    values: Tensor  # This rank's shard, as is the gradient.
    gradient: Tensor
    step: int
    flags: int
    settings: _Settings

    def parts(self) -> list[str]:
        keys = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(self.flags & AMSGRAD)
        return keys + ["master_weight"] * (self.values.dtype is not torch.float32)


def run_step(pipeline: Pipeline, updates: Sequence[Update], job: Job) -> Exception | None:
    """Gives the error instead of raising it, if it refused before anything had changed."""
    *earlier, last = _rounds(sorted(updates, key=lambda each: pipeline.slots[each.param].number))
    now, later = list[Update](), list[Update]()
    for update in last:
        (later if can_wait(update.values, update.gradient) else now).append(update)
    if later and not job.start():
        now, later = last, []
    try:
        checked = updates if earlier else later
        pipeline.native.check([_item(pipeline, update, is_direct=False) for update in checked])
        for each in (*earlier, now):
            _run(pipeline, each, job)
    except (TypeError, ValueError) as error:
        if not pipeline.native.is_sound():
            raise
        return error
    if later:
        _leave_to(job, pipeline, later)
    return None


def _rounds(updates: Sequence[Update]) -> list[list[Update]]:
    """Parameters that share a storage on disk take turns, or reading ahead would lose updates."""
    rounds: list[list[Update]] = [[]]
    turns: Counter[DiskStorage] = Counter()
    for update in reversed(updates):
        turn = 0
        if isinstance(update.values, DiskTensor):
            storage = view_of(update.values).storage
            turn = turns[storage]
            turns[storage] += 1
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(update)
    return [each[::-1] for each in reversed(rounds)]


def _leave_to(job: Job, pipeline: Pipeline, updates: Sequence[Update]) -> None:
    changed = [each.backing for each in storages_of(update.values for update in updates)]
    read = [each.backing for each in storages_of(update.gradient for update in updates)]
    lent = []
    for update in updates:
        values, gradient = lend(update.values, update.gradient, job)
        lent.append(update._replace(values=values, gradient=gradient))
    job.assign(partial(_run, pipeline, lent, job), owned=pipeline, changed=changed, read=read)


def _item(pipeline: Pipeline, update: Update, *, is_direct: bool) -> _Update:
    return (
        pipeline.slots[update.param].number,
        update.step,
        update.values if is_direct else None,
        FLOAT_TYPES[update.values.dtype],
        update.gradient if is_direct else None,
        FLOAT_TYPES[update.gradient.dtype],
        update.flags,
        update.settings,
    )


def _run(pipeline: Pipeline, updates: Sequence[Update], job: Job) -> None:
    """They are in the order of their slots."""
    items, bounced, on_disk = [], {}, {}
    for index, update in enumerate(updates):
        values, gradient = update.values, update.gradient
        is_direct = is_plain(values) and is_plain(gradient)
        if isinstance(values, DiskTensor) or isinstance(gradient, DiskTensor):
            on_disk[index] = values, gradient
        elif not is_direct:
            bounced[index] = values, gradient
        items.append(_item(pipeline, update, is_direct=is_direct))
    bounce = Bounce(pipeline.native.chunk_elements(), bounced)
    with Window(counted=False) as writes, Window(counted=False) as reads:
        hooks: Bounce | Prefetch = bounce
        if on_disk:
            hooks = Prefetch(on_disk, bounce, pipeline.buffers, reads, writes, job.poll)
        pipeline.native.step(items, hooks)
        writes.drain()
        reads.drain()
