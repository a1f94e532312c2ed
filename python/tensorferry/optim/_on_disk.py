"""Stepping parameters that are on disk themselves."""

from __future__ import annotations

import copy as copying
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from .._disk.job import Job
from .._disk.storage import DiskStorage, check_sound, editing, locked
from .._disk.tensor import DiskTensor, view_of, wrap
from .._disk.view import View, load, write
from .._native import Guard


def storages_of(tensors: Iterable[Tensor | None]) -> list[DiskStorage]:
    return [view_of(each).storage for each in tensors if isinstance(each, DiskTensor)]


class OnDisk:
    """Those of a step's weights and gradients that are."""

    def __init__(self, weights: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
        self._changed, self._read = storages_of(weights), storages_of(gradients)

    def locked(self) -> Guard:
        return locked(self._read, self._changed)

    def editing(self) -> ExitStack:
        """Unless the block runs to its end, the weights are spoiled."""
        check_sound([*self._read, *self._changed])
        return editing(self._changed)


def can_wait(weights: Tensor, gradient: Tensor) -> bool:
    """Whether a job may update them, since nobody can reach either without waiting for it."""
    if not (isinstance(weights, DiskTensor) and isinstance(gradient, DiskTensor)):
        return False
    view = view_of(weights)
    return (
        view.is_whole()
        and view.meta.is_contiguous()
        and view.storage.backing.can_lend(view.storage)
        and view_of(gradient).storage.backing.allow_unlocked_reads()
    )


def lend(weights: Tensor, gradient: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """Tensors of the job's own, for a pair that can wait."""
    assert isinstance(weights, DiskTensor)
    view = view_of(weights)
    stand_in = view.storage.backing.lend(view.storage, job.add_stage())
    return wrap(View(stand_in, view.meta, view.device)), copying.copy(gradient)


def _plain(tensor: Tensor) -> Tensor:
    return load([view_of(tensor)])[0] if isinstance(tensor, DiskTensor) else tensor


def read_copies(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Of those that are on disk, with their gradients. All of a step then costs them one pass."""
    copies: dict[Tensor, Tensor] = {}
    values: dict[object, Tensor] = {}  # Parameters that share theirs get both updates.
    for param in params:
        if isinstance(param, DiskTensor):
            if (place := view_of(param).place()) not in values:
                values[place] = _plain(param)
            copy = copies[param] = torch.nn.Parameter(values[place], param.requires_grad)
            vars(copy).update((k, v) for k, v in vars(param).items() if not k.startswith("_"))
            copy.grad = None if param.grad is None else _plain(param.grad)
    return copies


def write_back(copies: Mapping[Tensor, Tensor]) -> None:
    for param, copy in copies.items():
        assert isinstance(param, DiskTensor)
        torch.autograd.graph.increment_version(param)
        write([(view_of(param), copy)])
