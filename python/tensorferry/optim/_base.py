"""What the optimizers with their state on disk have in common."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._compat.optim import PassingHook
from .._disk.nested import leaves_of_kind, mapped
from .._disk.sharding import local_shard, sharded_like
from .._disk.storage import Backing, DiskStorage, Scratch
from .._disk.tensor import DiskTensor, check_readable, snapshot, view_of
from .._io.progress import reporting
from .._native import Guard
from ._state_file import StateReader, params_by_index, write_state

if TYPE_CHECKING:
    from .._io.progress import Progress
    from .._native import _Path

SUBJECT = "the optimizer's state"
REMEDY = "restore the model from a checkpoint, and call load_state() or load_state_dict()"


@dataclass
class Saved:
    """Hides a tensor from torch's loading, which would cast it and move it into memory."""

    tensor: Tensor
    dtype: torch.dtype  # That it is to have.


class DiskOptimizer(Optimizer):
    """Its `state` holds DiskTensors, which share one lock and are spoiled together."""

    _snapshot_device: torch.device | None = None  # Of state_dict()'s copies, if not their own.

    def _set_up(self, backing: Backing) -> None:
        self._scratch = backing.scratch
        self._access, self._integrity = backing.access, backing.integrity
        inner = self._inner()
        self._after_packing = PassingHook(inner, "register_state_dict_post_hook", first=True)
        self._before_loading = PassingHook(inner, "register_load_state_dict_pre_hook", first=False)
        self._after_loading = PassingHook(inner, "register_load_state_dict_post_hook", first=True)

    def _inner(self) -> Optimizer:
        """The optimizer that runs torch's state_dict() and load_state_dict(), and their hooks."""
        return self

    def _pack(self) -> StateDict:
        """Raises ValueError if the caller has left something in `state` that can't be used."""
        return super().state_dict()

    def _unpack(self, packed: StateDict, *, from_file: bool) -> None:
        super().load_state_dict(packed)

    def _accept(self, packed: StateDict, params: dict[Any, Tensor]) -> StateDict:
        """Check a state dict, and give it with each tensor that goes to disk as a Saved."""
        raise NotImplementedError

    def _take_in(self, *, was_sound: bool) -> None:
        """Put each Saved in `state` on disk, in place of all earlier state."""
        raise NotImplementedError

    def _file_entries(self, params: dict[Any, Tensor]) -> dict[str, Any]:
        """What a state file holds beside the state dict."""
        return {}

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def state_dict(self) -> StateDict:
        """A copy of all the state, as plain tensors. The plain optimizer can load it.

        A large one is mapped from a file in `swap_dir`, which goes with its last tensor.
        """
        with self._access.reading():
            return self._packed(copying=True)

    def save_state(
        self, path: _Path, *, atomic: bool | None = None, progress: Progress = None
    ) -> None:
        """Stream the state to a safetensors file, atomically. Each rank needs its own path.

        `atomic` is as for `tensorferry.write`.
        """
        with self._access.reading():
            packed = self._packed(copying=False)
            params = params_by_index(packed, self.param_groups)
            write_state(path, packed | self._file_entries(params), params, atomic, progress)

    def _packed(self, *, copying: bool) -> StateDict:
        def detach(_: object, packed: StateDict) -> None:
            """Before the user's hooks, so that what they change is not the state itself."""
            tensors = leaves_of_kind(packed["state"], Tensor) if copying else []
            copies = _copies(tensors, self._scratch, self._snapshot_device)
            packed["state"] = mapped(packed["state"], lambda _, leaf: copies.get(id(leaf), leaf))

        self._integrity.check()
        with Guard(self._after_packing.using(self._inner(), detach)):
            return self._pack()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Replace the state with one from this or a plain optimizer of the same kind."""
        with self._access.changing():
            self._load(state_dict, from_file=False)

    def load_state(self, path: _Path, *, progress: Progress = None) -> None:
        """Replace the state with a file's. One that is damaged or does not fit changes nothing."""
        with (
            reporting(progress),
            self._access.changing(),
            StateReader(path, self.param_groups, self._scratch) as file,
        ):
            self._load(file.state_dict, from_file=True)

    def _load(self, state_dict: StateDict, *, from_file: bool) -> None:
        """The user's hooks see whole states, before ours and after."""
        damage, was_sound = ExitStack(), self._integrity.is_sound

        def hide(_: object, packed: StateDict) -> StateDict:
            check_readable(map(local_shard, leaves_of_kind(packed["state"], Tensor)))
            accepted = self._accept(packed, params_by_index(packed, self.param_groups))
            damage.enter_context(self._integrity.replacing("loading a state"))
            return accepted

        def take_in(_: object) -> None:
            self._take_in(was_sound=was_sound)
            damage.close()

        with (
            damage,
            Guard(
                self._before_loading.using(self._inner(), hide),
                self._after_loading.using(self._inner(), take_in),
            ),
        ):
            self._unpack(state_dict, from_file=from_file)


def _copies(
    tensors: list[Tensor], scratch: Scratch, device: torch.device | None
) -> dict[int, Tensor]:
    """Of each tensor, by its identity."""
    on_disk = [each for each in tensors if isinstance(local_shard(each), DiskTensor)]
    shards = snapshot([local_shard(each) for each in on_disk], scratch, device)
    copies = {id(t): sharded_like(t, shard) for t, shard in zip(on_disk, shards, strict=True)}
    return copies | {id(each): each.clone() for each in tensors if id(each) not in copies}


def storage_in(backing: Backing, value: object) -> DiskStorage | None:
    """The storage of a DiskTensor or its DTensor, if it is all of one of this backing's."""
    if not isinstance(shard := local_shard(value), DiskTensor):
        return None
    view = view_of(shard)
    return view.storage if view.storage.backing is backing and view.is_whole() else None


def check_unshared(storages: Iterable[tuple[int, DiskStorage]]) -> None:
    """Given each with its parameter's position. A step would update only one of a pair."""
    seen: dict[DiskStorage, int] = {}
    for position, storage in storages:
        if storage in seen:
            other = (
                "it has it twice" if seen[storage] == position else "another parameter has it too"
            )
            raise ValueError(
                f"a tensor in the state of parameter {position} is on disk, and {other}; "
                "assign a clone()"
            )
        seen[storage] = position
