"""Any per-parameter torch optimizer, with its state on disk."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.optim import (
    PassingHook,
    hand_over_hooks,
    is_asked_to_keep_dtypes,
    keeping_dtypes,
    uncast,
)
from ..._io.progress import reporting
from ..._native import Engine, Guard, Store
from .._access import Access
from .._offload_shelf import Route, Shelf, Swapped, can_swap, leaves, mapped
from .._state_file import OnDisk, StateReader, StateWriter
from .._swapping import DEFAULT_MEMORY_LIMIT, Integrity, is_sharded, local_shard, parse_memory_limit
from .partial_step import Group, Piecewise, Step, check_group, check_per_parameter, probe_state
from .prefetch import Batch, Conveyor, Item
from .state import (
    PARAM_DTYPES,
    SHARDINGS,
    Incoming,
    describe_shardings,
    file_key,
    params_by_index,
    plan_loading,
    read_sources,
    restore,
)

if TYPE_CHECKING:
    from ..._io.progress import Progress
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


class _Member(NamedTuple):
    param: Tensor
    group: int
    places: list[int]  # More than one if the group lists it twice.


class Offloaded(Optimizer):
    """What offload() returns. It shares its groups and state with the wrapped `optimizer`."""

    def __init__(
        self,
        optimizer: Optimizer,
        swap_dir: _Path | Iterable[_Path],
        memory_limit: int | str,
        engine: Engine | None,
    ) -> None:
        check_per_parameter(optimizer)
        limit = parse_memory_limit(memory_limit)
        self.optimizer = optimizer
        self._shelf = Shelf(Store(swap_dir, engine=engine))
        self._conveyor = Conveyor(self._shelf, limit)
        self._integrity = Integrity()
        self._access = Access()
        self._reserved = 0
        self._reserve(optimizer.param_groups)
        on_disk = self._swap_out(optimizer.state)

        # Nothing above has changed the optimizer, so it is still usable after a refusal.
        optimizer.state.update(on_disk)
        self._share()
        hand_over_hooks(optimizer, self)  # Step hooks are to run once a step, not once a batch.
        self._piecewise = Piecewise(optimizer)
        self._before_loading = PassingHook(
            optimizer, "register_load_state_dict_pre_hook", first=False
        )
        self._after_loading = PassingHook(
            optimizer, "register_load_state_dict_post_hook", first=True
        )

    def _share(self) -> None:
        self.defaults = self.optimizer.defaults
        self.param_groups = self.optimizer.param_groups
        self.state = self.optimizer.state

    def _reserve(self, groups: Iterable[Group]) -> None:
        needed = self._reserved
        for group in groups:
            copies = sum(probe_state(self.optimizer, group).values())
            needed += copies * sum(
                local_shard(p).nbytes for p in group["params"] if p.requires_grad
            )
        self._shelf.store.reserve(needed)
        self._reserved = needed

    def _swap_out(self, states: dict[Tensor, Any]) -> dict[Tensor, Any]:
        on_disk = {}

        def work(batch: Batch[Tensor]) -> None:
            for param, *_ in batch.items:
                on_disk[param] = _stowed(batch, param, states[param])

        self._conveyor.run([self._item(param, param, None) for param in states], work)
        return on_disk

    @staticmethod
    def _item(subject: Any, param: Any, state: Any) -> Item[Any]:
        wanted = [leaf for _, leaf in leaves(state) if isinstance(leaf, Swapped)]
        size = sum(each.stored_bytes for each in wanted)
        if not state:
            size = local_shard(param).numel() * _GUESSED_BYTES_PER_ELEMENT
        if not is_sharded(param):
            return Item(subject, wanted, size, size)
        mesh_sizes = zip(param.device_mesh.shape, param.placements, strict=True)
        shards = math.prod(count for count, placement in mesh_sizes if not placement.is_replicate())
        return Item(subject, wanted, size, param.numel() // shards * _GUESSED_BYTES_PER_ELEMENT)

    def _share_back(self) -> None:
        """Callers may have assigned to either attribute."""
        self._piecewise.share(self.param_groups, self.state)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "an optimizer with its state on disk can't be pickled or copied; "
            "use save_state() or state_dict()"
        )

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
            self._in_pieces(None)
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
                self._in_pieces(functools.partial(method, *args, **kwargs), f"{name}()")

        return switch_mode

    def _in_pieces(self, method: Callable[[], object] | None, action: str = "a step") -> None:
        """Run a method over all parameters, or else the step over those with a gradient."""
        self._share_back()
        members = self._members(everyone=method is not None)
        items = [self._item(m, m.param, self.state.get(m.param)) for m in members]
        step = Step(self._piecewise, self.param_groups, method)
        with self._integrity.changing(action):
            # The caller or the optimizer may have dropped or replaced tensors.
            self._shelf.keep_only(self.state.values())
            self._conveyor.run(items, lambda batch: self._update(step, batch))
            if not items:
                step.take({}, {})
            step.finish()

    def _members(self, *, everyone: bool) -> Iterable[_Member]:
        members: dict[Tensor, _Member] = {}
        for at, group in enumerate(self.param_groups):
            for place, param in enumerate(group["params"]):
                if everyone or param.grad is not None:
                    members.setdefault(param, _Member(param, at, [])).places.append(place)
        return members.values()

    def _update(self, step: Step, batch: Batch[_Member]) -> None:
        places: dict[int, list[int]] = defaultdict(list)
        arrived = {}
        for (param, group, own_places), *_ in batch.items:
            places[group] += own_places
            if param in self.state:
                arrived[param] = _arrived(batch, self.state[param])
        updated = step.take(places, arrived)
        for (param, _, _), *_ in batch.items:
            if param in updated:
                self.state[param] = _stowed(batch, param, updated[param], self.state.get(param))
            else:
                self.state.pop(param, None)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all the state, in memory, as the wrapped optimizer would give it."""
        states = {}

        def work(batch: Batch[Tensor]) -> None:
            for param, *_ in batch.items:
                # Copies, so that no tensor shares its storage with the rest of its batch.
                states[param] = mapped(_arrived(batch, self.state[param]), _copied)

        with self._access.reading():
            self._integrity.check()
            self._conveyor.run([self._item(p, p, state) for p, state in self.state.items()], work)
            with self._piecewise.lent(self.param_groups, states):
                packed: dict[str, Any] = self.optimizer.state_dict()
        return packed

    def save_state(
        self, path: _Path, *, atomic: bool | None = None, progress: Progress = None
    ) -> None:
        """Stream the state to a safetensors file, atomically. Each rank needs its own path.

        `atomic` is as for `tensorferry.write`.
        """
        with reporting(progress), self._access.reading():
            self._integrity.check()
            states = {param: mapped(state, _described) for param, state in self.state.items()}
            with self._piecewise.lent(self.param_groups, states):
                packed = self.optimizer.state_dict()
            params = params_by_index(packed["param_groups"], self.param_groups)
            packed[PARAM_DTYPES] = {index: param.dtype for index, param in params.items()}
            if shardings := describe_shardings(self.state, params):
                packed[SHARDINGS] = shardings

            def work(batch: Batch[int]) -> None:
                file.write(
                    (index, file_key(route), batch.arrivals[leaf].shard)
                    for index, *_ in batch.items
                    for route, leaf in leaves(self.state[params[index]])
                    if isinstance(leaf, Swapped)
                )

            items = [self._item(i, p, self.state[p]) for i, p in params.items() if p in self.state]
            with StateWriter(path, packed, params.values(), atomic=atomic) as file:
                file.fill(lambda: self._conveyor.run(items, work))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state with one from this or a plain optimizer of the same kind."""
        with self._access.changing():
            self._load(state_dict, None, is_asked_to_keep_dtypes())

    def load_state(self, path: _Path, *, progress: Progress = None) -> None:
        """Replace the state with a file's. One that is damaged or does not fit changes nothing."""
        params = [param for group in self.param_groups for param in group["params"]]
        keep_dtypes = is_asked_to_keep_dtypes()
        with reporting(progress), self._access.changing(), StateReader(path, params) as file:
            is_adamws = PARAM_DTYPES not in file.state_dict
            if is_adamws:
                for state in file.state_dict["state"].values():
                    state.pop("master_weight", None)
            keep_scalars = keep_dtypes or not is_adamws
            with keeping_dtypes(keep_scalars):
                self._load(file.state_dict, file, keep_dtypes, keep_scalars)

    def _load(
        self,
        state_dict: dict[str, Any],
        file: StateReader | None,
        keep_dtypes: bool,
        keep_scalars: bool = False,
    ) -> None:
        """Put the tensors on disk as the last hook, so that torch only sees their placeholders."""
        states, params = {}, {}

        def work(batch: Batch[Incoming]) -> None:
            shards = read_sources([item.subject for item in batch.items], file)
            for incoming, *_ in batch.items:
                state = restore(incoming, shards)
                states[incoming.position] = _stowed(batch, incoming.param, state)
                params[incoming.position] = incoming.param

        def divert(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
            plan = plan_loading(optimizer, packed, keep_dtypes)
            sizes = [sum(source.size for source in each.sources.values()) for each in plan]
            replacing.enter_context(self._integrity.replacing())
            self._shelf.keep_only([])
            items = [Item(each, (), size, size) for each, size in zip(plan, sizes, strict=True)]
            self._conveyor.run(items, work)
            return packed | {"state": states}

        def undo_casts(optimizer: Optimizer) -> None:
            for position, param in params.items():
                if keep_scalars and param in optimizer.state:
                    optimizer.state[param] = uncast(optimizer.state[param], states[position])

        self._share_back()
        with (
            ExitStack() as replacing,
            self._piecewise.allowed(),
            Guard(
                self._before_loading.using(self.optimizer, divert),
                self._after_loading.using(self.optimizer, undo_casts),
            ),
        ):
            self.optimizer.load_state_dict(state_dict)
            self._share()


def _arrived(batch: Batch[Any], state: Any) -> Any:
    return mapped(state, lambda _, x: batch.arrivals[x].tensor() if isinstance(x, Swapped) else x)


def _stowed(batch: Batch[Any], param: Tensor, state: Any, before: Any = None) -> Any:
    """Start writing a state's tensors, each over its predecessor, and give the placeholders."""
    earlier = {route: leaf for route, leaf in leaves(before) if isinstance(leaf, Swapped)}
    address = local_shard(param).data_ptr()

    def stow(route: Route, leaf: Any) -> Any:
        # A view of the parameter takes no memory, and has to go on being one.
        if not can_swap(leaf) or (address and local_shard(leaf).data_ptr() == address):
            return leaf
        return batch.stow(leaf, earlier.get(route))

    return mapped(state, stow)


def _copied(_: Route, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _described(_: Route, leaf: Any) -> Any:
    return OnDisk(leaf.dtype, leaf.shape) if isinstance(leaf, Swapped) else leaf
