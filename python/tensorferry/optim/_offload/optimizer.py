"""The wrapper that offload() returns."""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..._compat.compiler import never_compiled
from ..._compat.optim import hand_over_hooks, is_asked_to_keep_dtypes, keeping_dtypes, uncast
from ..._disk.nested import Route, leaves, mapped
from ..._disk.sharding import is_sharded, local_shard
from ..._disk.store import DEFAULT_MEMORY_LIMIT, StoreBacking, Swap, stored_size
from ..._disk.tensor import DiskTensor, check_readable, take_over
from ..._native import Engine
from .._base import REMEDY, SUBJECT, DiskOptimizer, Saved, check_unshared, storage_in
from .._on_disk import OnDisk, read_copies, write_back
from .checks import Group, check_group, check_per_parameter, probe_state
from .in_memory import warn_if_kept, warn_of_state_elsewhere
from .partial_step import Step, Wrapped
from .prefetch import Batch, Item, run_in_batches
from .state import PARAM_DTYPES, accept, belongs_on_disk, to_disk

if TYPE_CHECKING:
    from ..._native import _Path

# Until a parameter has state, it is assumed to get this much: three float32 tensors.
_GUESSED_BYTES_PER_ELEMENT = 12


def offload(
    optimizer: Optimizer,
    swap_dir: _Path | Iterable[_Path],
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    *,
    engine: Engine | None = None,
) -> Offloaded:
    """Give an optimizer that acts like `optimizer`, with its state in `swap_dir`.

    Use the result in its place. It holds at most `memory_limit` (bytes, or text such as "1G")
    beside the largest parameter's state and temporaries.
    Raises TypeError for an optimizer whose update is not per parameter, such as LBFGS.
    """
    return Offloaded(optimizer, swap_dir, memory_limit, engine)


class Offloaded(DiskOptimizer, Optimizer):
    """What offload() returns. It shares its groups and state with the wrapped `optimizer`."""

    def __init__(
        self,
        optimizer: Optimizer,
        swap_dir: _Path | Iterable[_Path],
        memory_limit: int | str,
        engine: Engine | None,
    ) -> None:
        check_per_parameter(optimizer)
        self.optimizer, self._engine = optimizer, engine
        self._has_stepped = False
        self._swap = Swap(swap_dir, memory_limit, engine)
        self._backing = StoreBacking(self._swap, SUBJECT, REMEDY)
        self._share()
        self._reserve(optimizer.param_groups)
        with self._backing.access.changing():
            self._adopt()  # Up to its end, a failure leaves the optimizer as it was.

        hand_over_hooks(optimizer, self)  # Step hooks are to run once a step, not once a batch.
        self._wrapped = Wrapped(optimizer)
        self._set_up(self._backing)

    def _settings(self) -> tuple[list[str], int]:
        """For a copy."""
        with self._access.reading():
            self._integrity.check()
            self._share_back()
        return self._swap.folders, self._swap.memory_limit

    def __reduce__(self) -> tuple[Any, ...]:
        """An engine belongs to its process, so it is left out."""
        return offload, (self.optimizer, *self._settings())

    def __copy__(self) -> Offloaded:
        settings = self._settings()
        return Offloaded(copy.copy(self.optimizer), *settings, self._engine)

    def __deepcopy__(self, memo: dict[int, Any]) -> Offloaded:
        settings = self._settings()
        return Offloaded(copy.deepcopy(self.optimizer, memo), *settings, self._engine)

    def _share(self) -> None:
        self.defaults = self.optimizer.defaults
        self.param_groups = self.optimizer.param_groups
        self.state = self.optimizer.state

    def _share_back(self) -> None:
        """Callers may have assigned to either attribute."""
        self._wrapped.share(self.param_groups, self.state)

    def _reserve(self, groups: Iterable[Group]) -> None:
        self._swap.reserve_more(
            sum(
                sum(probe_state(self.optimizer, group).values())
                * sum(_bytes_to_update(param) for param in group["params"])
                for group in groups
            )
        )

    def _adopt(self) -> dict[Tensor, int]:
        """Move to disk what callers have put in `state`. Gives the memory that each state needs."""
        owned = []
        assigned: dict[Tensor, dict[Route, Saved]] = {}
        sizes: dict[Tensor, int] = defaultdict(int)
        for position, (param, state) in enumerate(self.state.items()):
            for route, leaf in leaves(state):
                if storage := storage_in(self._backing, leaf):
                    owned.append((position, storage))
                elif belongs_on_disk(leaf, param):
                    assigned.setdefault(param, {})[route] = Saved(leaf, leaf.dtype)
                    check_readable([local_shard(leaf)])
                else:
                    warn_if_kept(self.optimizer, param, route, leaf)
                    continue
                sizes[param] += stored_size(local_shard(leaf).nbytes)
        check_unshared(owned)
        for param, moved in to_disk(self._backing, assigned, loading=False).items():
            kept = {at: take_over(each.tensor, moved[at]) for at, each in assigned[param].items()}
            self._set_state(param, mapped(self.state[param], kept.get))
        return sizes

    def _set_state(self, param: Tensor, state: Any) -> None:
        """Callers may hold the parameter's dict, so it stays the same one."""
        old = self.state.get(param)
        if isinstance(old, dict) and type(old) is type(state):
            old.update(state)
            for key in old.keys() - state.keys():
                del old[key]
        else:
            self.state[param] = state

    def __repr__(self) -> str:
        return f"offload({self.optimizer!r})"

    def add_param_group(self, param_group: Group) -> None:
        with self._access.changing():
            self._share_back()
            self.optimizer.add_param_group(param_group)
            try:
                check_group(self.optimizer, self.param_groups[-1])
                self._reserve(self.param_groups[-1:])
            except BaseException:
                self.param_groups.pop()
                raise

    @never_compiled
    @Optimizer.profile_hook_step  # Runs the step hooks.
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        Signal handlers wait for it. If an error or Ctrl-C ends it midway, later steps are refused
        until a state is loaded.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._access.changing():
            self._in_batches(None, "a step")
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        with self._access.holding():
            self._share_back()
            self.optimizer.zero_grad(*args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """train() and eval(), if the optimizer has them. Trainers look for them with hasattr."""
        if name not in ("train", "eval"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        method = getattr(self.optimizer, name)

        def switch_mode(*args: Any, **kwargs: Any) -> None:
            with self._access.changing():
                self._in_batches(functools.partial(method, *args, **kwargs), f"{name}()")

        return switch_mode

    def _in_batches(self, method: Callable[[], object] | None, action: str) -> None:
        """Run a method over all parameters, or else the step over those with a gradient."""
        self._share_back()
        self._integrity.check()
        sizes = self._adopt()
        items: dict[Tensor, Item] = {}
        for at, group in enumerate(self.param_groups):
            for place, param in enumerate(group["params"]):
                if method is not None or param.grad is not None:
                    size = sizes[param] if self.state.get(param) else None
                    items.setdefault(param, _item(param, at, size)).places.append(place)
        step = Step(self._wrapped, self.param_groups, method)
        on_disk = OnDisk(items, (param.grad for param in items))
        with on_disk.locked(), on_disk.editing(), self._integrity.changing(action):
            work = functools.partial(self._update, step)
            run_in_batches(items.values(), self.state, self._backing, work)
            if not items:
                step.take({}, {}, {})
            step.finish()
        if items and not self._has_stepped:
            self._has_stepped = True
            warn_of_state_elsewhere(self.optimizer)

    def _update(self, step: Step, batch: Batch) -> None:
        places: dict[int, list[int]] = defaultdict(list)
        for item in batch.items:
            places[item.group] += item.places
        params = [item.param for item in batch.items]
        copies = read_copies(params)
        state = {p: batch.lend(self.state[p]) for p in params if p in self.state}
        updated = step.take(places, state, copies)
        write_back(copies)
        for param in params:
            if param in updated:
                for route, leaf in leaves(updated[param]):
                    warn_if_kept(self.optimizer, param, route, leaf)
                self._set_state(param, batch.write_back(param, updated[param]))
            else:
                self.state.pop(param, None)

    def _inner(self) -> Optimizer:
        return self.optimizer

    def _pack(self) -> StateDict:
        with self._wrapped.lent(self.param_groups, self.state):
            return self.optimizer.state_dict()

    def _file_entries(self, params: dict[Any, Tensor]) -> dict[str, Any]:
        return {PARAM_DTYPES: {index: param.dtype for index, param in params.items()}}

    def _unpack(self, packed: StateDict, *, from_file: bool) -> None:
        self._keeps_dtypes = is_asked_to_keep_dtypes()
        self._keeps_scalars = self._keeps_dtypes or (from_file and PARAM_DTYPES in packed)
        if from_file and PARAM_DTYPES not in packed:  # It is AdamW's.
            for state in packed["state"].values():
                state.pop("master_weight", None)
        self._share_back()
        with (
            keeping_dtypes(self._keeps_scalars) if from_file else nullcontext(),
            self._wrapped.allowed(),
        ):
            self.optimizer.load_state_dict(packed)
            self._share()
        # An optimizer's own loading code may have put tensors of `packed` in its state since.
        with self._integrity.changing("loading a state"):
            self._adopt()

    def _accept(self, packed: StateDict, params: dict[Any, Tensor]) -> StateDict:
        states = accept(self.optimizer, packed, params, self._keeps_dtypes)
        self._given = {params[index]: state for index, state in states.items()}
        return packed | {"state": states}

    def _take_in(self, *, was_sound: bool) -> None:
        self._share()  # The old state gives up its disk space first.
        given, self._given = self._given, {}
        for param in given.keys() & self.state.keys() if self._keeps_scalars else ():
            self.state[param] = uncast(self.state[param], given[param])
        self.state.update(to_disk(self._backing, self.state, loading=True))


def _bytes_to_update(param: Tensor) -> int:
    return local_shard(param).nbytes if param.requires_grad and not is_lazy(param) else 0


def _item(param: Any, group: int, size: int | None) -> Item:
    if size is None:
        size = local_shard(param).numel() * _GUESSED_BYTES_PER_ELEMENT
    if isinstance(param, DiskTensor):
        size += 2 * param.nbytes  # For its copy, and its gradient's.
    if not is_sharded(param):
        return Item(param, group, [], size, size)
    mesh_sizes = zip(param.device_mesh.shape, param.placements, strict=True)
    shards = math.prod(count for count, placement in mesh_sizes if not placement.is_replicate())
    return Item(param, group, [], size, param.numel() // shards * _GUESSED_BYTES_PER_ELEMENT)
