"""torch.optim.AdamW, with its state on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT, StateDict

from ..._compat.compiler import never_compiled
from ..._compat.optim import unscales_in_step_if
from ..._disk import masters
from ..._disk.job import Job
from ..._disk.nested import replaced
from ..._disk.sharding import is_sharded, local_shard, shard_for
from ..._disk.store import DEFAULT_MEMORY_LIMIT, Swap
from ..._disk.tensor import DiskTensor, check_readable, load
from .._base import DiskOptimizer, Saved, check_unshared, storage_in
from .._on_disk import OnDisk
from .pipeline import (
    AMSGRAD,
    FORGET,
    MAXIMIZE,
    PARTS,
    STATE_DTYPES,
    Pipeline,
    Slot,
    float_type,
    slot_of,
)
from .step import Update, run_step

if TYPE_CHECKING:
    from ..._native import _Path

# The shard that each (parameter, key) of the state is to be filled with.
_Sources = dict[tuple[Tensor, str], Tensor]

_SETTINGS = "swap_settings"  # In a pickle.
_NOT_IN_A_GRAPH = "a step that swaps can be neither capturable nor differentiable"


# GradScaler can't unscale float16 gradients. For others, frameworks expect torch's unfused way.
@unscales_in_step_if(
    lambda self: self._is_fused or any(p.dtype is torch.half for p in self._params())
)
class AdamW(DiskOptimizer, torch.optim.AdamW):
    """torch.optim.AdamW, with its state in `swap_dir`: one directory or several.

    It uses at most `memory_limit` (bytes, or text such as "1G") whatever the model's size.
    bfloat16 and float16 parameters get float32 master weights, on disk too.
    A `state_dtype` of "bfloat16" or "int8" makes the state a half or a quarter of the size.
    `foreach` changes nothing, and `fused` only who unscales the gradients under GradScaler.
    """

    _snapshot_device = torch.device("cpu")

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
        state_dtype: str | torch.dtype = "float32",
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if capturable or differentiable:
            raise ValueError(_NOT_IN_A_GRAPH)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._open(swap_dir, memory_limit, bool(fused), _name_of(state_dtype))

    def _open(
        self,
        swap_dir: _Path | Iterable[_Path],
        limit: int | str,
        is_fused: bool,
        state_dtype: str = "float32",
    ) -> None:
        self._is_fused = is_fused
        self._swap = Swap(swap_dir, limit)
        self._pipeline = Pipeline(self._swap, state_dtype)
        self._set_up(self._pipeline)
        self._reserve(self.param_groups)
        masters.optimizers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        with self._access.reading():
            self._integrity.check()
        settings = (
            self._swap.folders,
            self._swap.memory_limit,
            self._is_fused,
            self._pipeline.state_dtype,
        )
        return super().__getstate__() | {_SETTINGS: settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's loading calls it too, without the settings."""
        super().__setstate__({key: value for key, value in state.items() if key != _SETTINGS})
        if _SETTINGS in state:
            self._open(*state[_SETTINGS])
            with self._access.changing():
                self._adopt(self._assigned())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise ValueError("a parameter appears twice in one parameter group")
            if param_group["capturable"] or param_group["differentiable"]:
                raise ValueError(_NOT_IN_A_GRAPH)
            _check_decay(param_group)
            # The constructor reserves for all its groups together, so that they share chunks.
            if hasattr(self, "_pipeline"):
                with self._access.changing():
                    self._reserve([param_group])
        except BaseException:
            self.param_groups.pop()
            raise

    def _reserve(self, groups: list[dict[str, Any]]) -> None:
        """A frozen or lazy parameter takes no room until it gets a gradient."""
        self._pipeline.admit(
            (param, _flags(group))
            for group in groups
            for param in group["params"]
            if param.requires_grad and not is_lazy(param)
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

        return never_compiled(step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        Signal handlers wait for it. If an error or Ctrl-C ends it midway, later steps are refused
        until a state is loaded. A streamed model's weights may still be changing when it returns:
        each use of one waits for that, and raises if it has failed.
        """
        with self._access.holding():
            self._integrity.check()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", None):
            with self._access.changing():
                self._integrity.check()
                sources = self._assigned()
                if self._pipeline.keep_only([*self._params(), *self.state]):
                    self._reserve(self.param_groups)
                    sources = self._assigned()
                self._adopt(sources)
                updates = list(self._updates())
                self._pipeline.admit((update.param, update.flags) for update in updates)
                self._clear_leftovers(updates)
                self._apply(updates)
        return loss

    def _assigned(self) -> _Sources:
        """Check `state`, where callers may assign, move and delete. Gives what is out of place."""
        owners: dict[Slot, Tensor] = {}
        sources: _Sources = {}
        owned = []
        for position, param in enumerate(self._params()):
            state = self.state.get(param, {})
            if "step" not in state and PARTS.keys().isdisjoint(state):
                continue
            name = f"the state of parameter {position}"
            _check_keys(state, name)
            own, before = None, len(sources)  # The first free slot that any of its state is in.
            for key in filter(state.__contains__, PARTS):
                if storage := storage_in(self._pipeline, state[key]):
                    owned.append((position, storage))
                slot = slot_of(key, state[key]) if storage else None
                if slot and not own and slot not in owners:
                    own, owners[slot] = slot, param
                if not slot or slot is not own:
                    sources[param, key] = _fitted(param, state[key], f"{key} in {name}")
            if own and (len(sources) > before or own is not self._pipeline.slots.get(param)):
                _check_size(local_shard(param), own)
        check_unshared(owned)
        self._pipeline.hand_over(owners)
        return sources

    def _adopt(self, sources: _Sources) -> None:
        if sources:
            check_readable(sources.values())
            self._admit(sources)
            with self._integrity.changing("moving assigned state to disk"):
                for (param, key), copy in self._pipeline.assign(sources).items():
                    kept = self._pipeline.take_over(param, key, sources[param, key], copy)
                    self.state[param][key] = kept

    def _admit(self, sources: _Sources) -> None:
        self._pipeline.admit((p, AMSGRAD if key == "max_exp_avg_sq" else 0) for p, key in sources)

    def _clear_leftovers(self, updates: list[Update]) -> None:
        """A part that `state` lacks starts as zeros, whatever its slot held before."""
        forgotten, zeros = [], {}
        for update in updates:
            slot = self._pipeline.slots[update.param]
            if update.flags & FORGET:  # The step itself clears these.
                forgotten += [(slot, key) for key in update.parts()]
                continue
            for key in (slot.parts.keys() - self.state[update.param].keys()) & {*update.parts()}:
                zeros[update.param, key] = torch.zeros((), device="cpu").expand(update.values.shape)
        self._pipeline.vacate(forgotten)
        self._adopt(zeros)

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
                if "step" not in self.state.get(param, ()):
                    yield Update(param, values, gradient, 1, flags | FORGET, settings)
                    continue
                _check_size(values, self._pipeline.slots[param])
                step = int(self.state[param]["step"]) + 1
                yield Update(param, values, gradient, step, flags, settings)

    def _apply(self, updates: list[Update]) -> None:
        for update in updates:
            # No loan of their memory counts a version for these.
            if is_sharded(update.param) or isinstance(update.values, DiskTensor):
                torch.autograd.graph.increment_version(update.param)
        on_disk = OnDisk((each.values for each in updates), (each.gradient for each in updates))
        job = Job("a step")
        # The job begins last, or the end of the other blocks could clear the mark of its failure.
        with (
            on_disk.locked(),
            job.preparing(),
            on_disk.editing(),
            self._integrity.changing("a step"),
        ):
            if (refusal := run_step(self._pipeline, updates, job)) is None:
                for update in updates:
                    state = self.state[update.param]
                    state["step"] = _step_count(update.step)
                    for key in update.parts():
                        if key not in state:
                            state[key] = self._pipeline.tensor_for(update.param, key)
                return
        raise refusal

    def _pack(self) -> StateDict:
        self._assigned()
        check_readable(self._params())  # Masters may be read from them.
        return super()._pack()

    def _accept(self, packed: StateDict, params: dict[Any, Tensor]) -> StateDict:
        for group in packed["param_groups"]:
            if lacking := {"lr", "betas", "eps", "weight_decay"} - group.keys():
                raise ValueError(f"this is not AdamW's state: a group lacks {sorted(lacking)}")
        states, sources = dict(packed["state"]), {}
        for position, param in params.items():
            if not (state := states.get(position)):
                continue
            name = f"the state of parameter {position}"
            _check_keys(state, name)
            if not 0 <= float(state["step"]) < 2**62:
                raise ValueError(f"{name} has a step count of {float(state['step'])}")
            kept = states[position] = {"step": _step_count(int(state["step"]))}
            for key, value in state.items():
                if key in PARTS:
                    sources[param, key] = _fitted(param, value, f"{key} in {name}")
                    kept[key] = Saved(sources[param, key], torch.float32)
                elif key != "step":
                    kept[key] = replaced(value, DiskTensor, lambda each: load([each])[0])
        self._admit(sources)
        # Either of these would make torch move each step count to its parameter's device.
        groups = [group | {"fused": None, "capturable": False} for group in packed["param_groups"]]
        return packed | {"state": states, "param_groups": groups}

    def _take_in(self, *, was_sound: bool) -> None:
        self._pipeline.reset(keep_values=was_sound)
        sources = {
            (param, key): value.tensor
            for param in self._params()
            for key, value in self.state.get(param, {}).items()
            if isinstance(value, Saved)
        }
        for (param, key), tensor in self._pipeline.assign(sources).items():
            self.state[param][key] = tensor


def _name_of(state_dtype: str | torch.dtype) -> str:
    for name, dtype in STATE_DTYPES.items():
        if state_dtype in (name, dtype):
            return name
    raise ValueError(f"state_dtype must be one of {list(STATE_DTYPES)}, not {state_dtype!r}")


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


def _check_size(values: Tensor, slot: Slot) -> None:
    if values.numel() != slot.elements:
        raise ValueError(
            f"a parameter has {values.numel()} elements, and its state {slot.elements}"
        )


def _step_count(steps: int) -> Tensor:
    return torch.scalar_tensor(steps, dtype=torch.float32, device="cpu")


def _fitted(param: Tensor, value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor) or not value.dtype.is_floating_point:
        raise ValueError(f"{name} is not a tensor of floats")
    shard: Tensor = shard_for(param, value)
    if tuple(shard.shape) != (shape := tuple(local_shard(param).shape)):
        raise ValueError(f"{name} has shape {tuple(shard.shape)}, and the parameter {shape}")
    return shard
