"""torch.optim.AdamW, with its state on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from ..._compat.optim import PassingHook, unscales_in_step
from ..._io.progress import reporting
from ..._native import Guard
from .._access import DEFERRING_SIGNALS, Access
from .._adamw_shards import shard_for, sharded_like
from .._state_file import OnDisk, StateReader, StateWriter
from .._swapping import DEFAULT_MEMORY_LIMIT, Integrity, is_sharded, local_shard, parse_memory_limit
from .bounce import gather
from .pipeline import (
    AMSGRAD,
    FORGET,
    MAXIMIZE,
    PARTS,
    Array,
    DiskState,
    Place,
    Stored,
    Update,
    Window,
    float_type,
)

if TYPE_CHECKING:
    from ..._io.progress import Progress
    from ..._native import _Path

_Sources = dict[Array, Tensor | OnDisk]
_Addresses = dict[int, tuple[Any, str]]

_NOT_IN_A_GRAPH = "a step that swaps can be neither capturable nor differentiable"


@unscales_in_step
class AdamW(torch.optim.AdamW):
    """torch.optim.AdamW, with its float32 state in `swap_dir`: one directory or several.

    It uses at most `memory_limit` (bytes, or text such as "1G") whatever the model's size.
    bfloat16 and float16 parameters get float32 master weights, on disk too.
    `foreach` and `fused` are accepted and change nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        swap_dir: _Path | Iterable[_Path],
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if capturable or differentiable:
            raise ValueError(_NOT_IN_A_GRAPH)
        limit = parse_memory_limit(memory_limit)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._integrity = Integrity()
        self._access = Access()
        self._after_packing = PassingHook(self, "register_state_dict_post_hook", first=True)
        self._before_loading = PassingHook(self, "register_load_state_dict_pre_hook", first=False)
        self._after_loading = PassingHook(self, "register_load_state_dict_post_hook", first=True)
        self._disk = DiskState(swap_dir, limit)
        self._reserve(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise ValueError("a parameter appears twice in one parameter group")
            if param_group["capturable"] or param_group["differentiable"]:
                raise ValueError(_NOT_IN_A_GRAPH)
            _check_decay(param_group)
            # The constructor reserves for all its groups together, so that they share chunks.
            if hasattr(self, "_disk"):
                with self._access.changing():
                    self._reserve([param_group])
        except BaseException:
            self.param_groups.pop()
            raise

    def _reserve(self, groups: list[dict[str, Any]]) -> None:
        """A frozen parameter takes no room until it gets a gradient."""
        self._disk.admit(
            (param, _flags(group))
            for group in groups
            for param in group["params"]
            if param.requires_grad
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "an optimizer with its state on disk can't be pickled or copied; "
            "use save_state() or state_dict()"
        )

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps step() with this, so it also sees the exceptions of hooks and subclasses."""
        hooked = torch.optim.AdamW.profile_hook_step(func)

        @functools.wraps(hooked)
        def step(self: AdamW, *args: Any, **kwargs: Any) -> Any:
            try:
                return hooked(self, *args, **kwargs)
            except BaseException:
                # GradScaler leaves these behind, and would multiply its next scale by this one.
                vars(self).pop("grad_scale", None)
                vars(self).pop("found_inf", None)
                raise

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        Signal handlers wait for it. If an error or Ctrl-C ends it midway, later steps are refused
        until a state is loaded.
        """
        with self._access.holding():
            self._integrity.check()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", None):
            with self._access.changing():
                self._adopt()
                updates = list(self._updates())
                self._disk.admit((update.param, update.flags) for update in updates)
                self._apply(updates)
        return loss

    def _adopt(self) -> None:
        """Make the disk agree with `state`, where callers may assign, move and delete entries."""
        owners: dict[Place, Tensor] = {}
        sources: _Sources = {}
        dropped: list[Array] = []
        for position, param in enumerate(self._params()):
            state = self.state.get(param, {})
            if "step" not in state and PARTS.keys().isdisjoint(state):
                continue
            name = f"the state of parameter {position}"
            _check_keys(state, name)
            assigned = {
                Array(param, position, key): _fitted(param, state[key], f"{key} in {name}")
                for key in PARTS
                if key in state and not isinstance(state[key], Stored)
            }
            sources |= assigned
            if place := self._place_in(state, name):
                if owners.setdefault(place, param) is not param:
                    raise ValueError(f"{name} is on disk, and another parameter has it too")
                if assigned or place is not self._disk.places.get(param):
                    _check_size(local_shard(param), place)
            if place := place or self._disk.places.get(param):
                dropped += [Array(param, position, key) for key in place.parts if key not in state]
        self._disk.hand_over(owners)
        if not sources and not dropped:
            return
        self._admit(sources)
        for array in dropped:
            zero = torch.zeros((), dtype=torch.float32, device="cpu")
            sources[array] = zero.expand(local_shard(array.param).numel())
        with self._integrity.changing("moving assigned state to disk"):
            self._write(sources, None, {})
            for param, _, key in dropped:
                del self.state[param][key], self._disk.places[param].parts[key]

    def _place_in(self, state: dict[str, Any], name: str) -> Place | None:
        """Where a state's placeholders point, if it has any."""
        places = {
            self._disk.place_of(key, value)
            for key, value in state.items()
            if isinstance(value, Stored)
        }
        if None in places or len(places) > 1:
            raise ValueError(
                f"{name} has a placeholder that is out of date, or from another key, state or "
                "optimizer; assign tensors, such as those of state_dict()"
            )
        return places.pop() if places else None

    def _admit(self, sources: _Sources) -> None:
        self._disk.admit(
            (array.param, AMSGRAD if array.key == "max_exp_avg_sq" else 0) for array in sources
        )

    def _write(self, sources: _Sources, file: StateReader | None, addresses: _Addresses) -> None:
        for batch in self._disk.batches(sources):
            _fill(batch, sources, file, addresses)
            self._disk.write(batch)
        for param, _, key in sources:
            self.state[param][key] = self._disk.places[param].mark_filled(key)

    def _updates(self) -> Iterator[Update]:
        grad_scale = getattr(self, "grad_scale", None)
        scale = 1.0 if grad_scale is None else float(grad_scale)
        for group in self.param_groups:
            _check_decay(group)
            beta1, beta2 = map(float, group["betas"])
            lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
            settings, flags = (lr, beta1, beta2, eps, decay, scale), _flags(group)
            for param in group["params"]:
                if param.grad is None:
                    continue
                values, gradient = local_shard(param), shard_for(param, param.grad)
                float_type(values, "a parameter")
                float_type(gradient, "a gradient")
                if values.is_meta:
                    raise TypeError("a parameter on the meta device has no values to update")
                if gradient.shape != values.shape:
                    raise ValueError(
                        f"a parameter of shape {tuple(values.shape)} has a gradient of shape "
                        f"{tuple(gradient.shape)}"
                    )
                if not self._has_state(param):
                    yield Update(param, values, gradient, 1, flags | FORGET, settings)
                    continue
                _check_size(values, self._disk.places[param])
                step = int(self.state[param]["step"]) + 1
                yield Update(param, values, gradient, step, flags, settings)

    def _has_state(self, param: Tensor) -> bool:
        return "step" in self.state.get(param, ())

    def _apply(self, updates: list[Update]) -> None:
        for update in updates:
            if is_sharded(update.param):  # which counts its versions apart from its shard's
                torch.autograd.graph.increment_version(update.param)
        with self._integrity.changing():
            try:
                self._disk.step(updates)
            except (TypeError, ValueError) as error:
                if not self._disk.is_sound():
                    raise
                refusal = error  # before it began, so the state stays usable
            else:
                for update in updates:
                    state = self.state[update.param]
                    state["step"] = _step_count(update.step)
                    state.update(self._disk.places[update.param].parts)
                return
        raise refusal

    def state_dict(self) -> StateDict:
        """A copy of all the state, in host memory. torch.optim.AdamW can load it."""

        def read(arrays: list[Array]) -> list[Tensor]:
            shards = [
                torch.empty(local_shard(array.param).shape, dtype=torch.float32, device="cpu")
                for array in arrays
            ]
            self._disk.read(Window(a, 0, shard) for a, shard in zip(arrays, shards, strict=True))
            return [sharded_like(a.param, shard) for a, shard in zip(arrays, shards, strict=True)]

        with self._access.reading():
            return self._pack(read)

    def save_state(
        self, path: _Path, *, atomic: bool | None = None, progress: Progress = None
    ) -> None:
        """Stream the state to a safetensors file, atomically. Each rank needs its own path.

        `atomic` is as for `tensorferry.write`.
        """
        stand_ins: dict[Array, OnDisk] = {}

        def describe(arrays: list[Array]) -> Iterable[OnDisk]:
            for array in arrays:
                stand_ins[array] = OnDisk(torch.float32, tuple(local_shard(array.param).shape))
            return stand_ins.values()

        with reporting(progress), self._access.reading():
            packed = self._pack(describe)
            found = _addresses(packed)
            names = {array: found[id(it)] for array, it in stand_ins.items() if id(it) in found}

            def produce() -> None:
                for batch in self._disk.batches(names):
                    self._disk.read(batch)
                    out.write([(*names[array], floats) for array, _, floats in batch])

            with StateWriter(path, packed, self._params(), atomic=atomic) as out:
                out.fill(produce)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _pack(self, stand_in: Callable[[list[Array]], Iterable[object]]) -> StateDict:
        """torch's state dict, with each array put in before the user's hooks see it."""

        def complete(_: object, packed: StateDict) -> None:
            with Guard(DEFERRING_SIGNALS):
                self._adopt()
            states = packed["state"] = {at: dict(state) for at, state in packed["state"].items()}
            arrays = [
                Array(param, position, key)
                for position, param in self._positions(packed).items()
                if self._has_state(param)
                for key in PARTS
                if key in self._disk.places[param].parts
            ]
            for array, value in zip(arrays, stand_in(arrays), strict=True):
                states[array.position][array.key] = value

        self._integrity.check()
        with Guard(self._after_packing.using(self, complete)):
            packed = super().state_dict()
        return packed

    def _positions(self, packed: StateDict) -> dict[Any, Tensor]:
        """The parameter that each key of a state dict's "state" stands for."""
        ours = [len(group["params"]) for group in self.param_groups]
        theirs = [len(group["params"]) for group in packed["param_groups"]]
        if ours != theirs:
            raise ValueError(
                f"the state is for groups of {theirs} parameters, and the optimizer has {ours}"
            )
        return {
            position: param
            for saved, group in zip(packed["param_groups"], self.param_groups, strict=True)
            for position, param in zip(saved["params"], group["params"], strict=True)
        }

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Replace the state with one from this class or from torch.optim.AdamW."""
        with self._access.changing():
            self._load(state_dict, None)

    def load_state(self, path: _Path, *, progress: Progress = None) -> None:
        """Replace the state with a file's. One that is damaged or does not fit changes nothing."""
        with (
            reporting(progress),
            self._access.changing(),
            StateReader(path, self._params()) as saved,
        ):
            self._load(saved.state_dict, saved)

    def _load(self, state_dict: StateDict, file: StateReader | None) -> None:
        """Keep the arrays from torch, which would copy them to the parameters' device and dtype."""
        sources: _Sources = {}
        addresses = _addresses(state_dict) if file else {}
        damage = ExitStack()

        def divert(_: object, packed: StateDict) -> StateDict:
            small = self._take_arrays(packed, sources)
            self._admit(sources)
            damage.enter_context(self._integrity.replacing())
            return small

        def store(_: object) -> None:
            self._disk.reset()
            self._write(sources, file, addresses)
            damage.close()

        before, after = self._before_loading, self._after_loading
        with damage, Guard(before.using(self, divert), after.using(self, store)):
            super().load_state_dict(state_dict)

    def _take_arrays(self, packed: StateDict, sources: _Sources) -> StateDict:
        """Check a state dict, note its arrays in `sources`, and return the rest."""
        for group in packed["param_groups"]:
            if lacking := {"lr", "betas", "eps", "weight_decay"} - group.keys():
                raise ValueError(f"this is not AdamW's state: a group lacks {sorted(lacking)}")
        states = dict(packed["state"])
        for position, param in self._positions(packed).items():
            if not (state := states.get(position)):
                continue
            name = f"the state of parameter {position}"
            _check_keys(state, name)
            if not 0 <= float(state["step"]) < 2**62:
                raise ValueError(f"{name} has a step count of {float(state['step'])}")
            small = states[position] = {"step": _step_count(int(state["step"]))}
            for key, value in state.items():
                if key in PARTS:
                    sources[Array(param, position, key)] = _fitted(param, value, f"{key} in {name}")
                elif isinstance(value, OnDisk):
                    raise ValueError(f"this is not AdamW's state: {name} has {key!r}")
                elif key != "step":
                    small[key] = value
        # Either of these would make torch move each step count to its parameter's device.
        groups = [group | {"fused": None, "capturable": False} for group in packed["param_groups"]]
        return packed | {"state": states, "param_groups": groups}


def _flags(group: dict[str, Any]) -> int:
    return (AMSGRAD if group["amsgrad"] else 0) | (MAXIMIZE if group["maximize"] else 0)


def _check_decay(group: dict[str, Any]) -> None:
    if not group.get("decoupled_weight_decay", True):
        raise ValueError(
            "AdamW's weight decay is always decoupled; "
            "offload(torch.optim.Adam(...)) takes decoupled_weight_decay=False"
        )


def _check_keys(state: dict[str, Any], name: str) -> None:
    if lacking := {"step", "exp_avg", "exp_avg_sq"} - state.keys():
        raise ValueError(f"this is not AdamW's state: {name} lacks {sorted(lacking)}")


def _check_size(values: Tensor, place: Place) -> None:
    if values.numel() != place.elements:
        raise ValueError(
            f"a parameter has {values.numel()} elements, and its state {place.elements}"
        )


def _step_count(steps: int) -> Tensor:
    return torch.scalar_tensor(steps, dtype=torch.float32, device="cpu")


def _fitted(param: Tensor, value: object, name: str) -> Tensor | OnDisk:
    if isinstance(value, Tensor):
        value = shard_for(param, value)
    if not isinstance(value, Tensor | OnDisk) or not value.dtype.is_floating_point:
        raise ValueError(f"{name} is not a tensor of floats")
    if tuple(value.shape) != (shape := tuple(local_shard(param).shape)):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, and the parameter {shape}")
    return value


def _addresses(packed: StateDict) -> _Addresses:
    """Where each stand-in is, by identity: the user's hooks may move them about."""
    return {
        id(value): (position, key)
        for position, state in packed["state"].items()
        for key, value in state.items()
        if isinstance(value, OnDisk)
    }


def _fill(
    batch: list[Window], sources: _Sources, file: StateReader | None, addresses: _Addresses
) -> None:
    reads, conversions = [], []
    for array, first, floats in batch:
        source = sources[array]
        if isinstance(source, Tensor):
            gather(source, first, floats)
            continue
        into = floats
        if source.dtype is not torch.float32:
            into = torch.empty_like(floats, dtype=source.dtype)
            conversions.append((floats, into))
        reads.append((*addresses[id(source)], into, first * into.element_size()))
    if file is not None:
        file.read(reads)
    for floats, into in conversions:
        floats.copy_(into)
