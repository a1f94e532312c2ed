"""The places in a module that hold tensors, and matching them to a checkpoint's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..._compat.modules import is_extra_state, tables_of
from .lazy import read

_MOST_NAMED = 8


class MismatchError(ValueError, RuntimeError):
    """load_state_dict raises a RuntimeError for the same faults."""


class Slot(NamedTuple):
    name: str
    owner: nn.Module
    table: dict[str, Tensor | None]
    key: str


class Group(NamedTuple):
    """A tensor of the module's, and all the slots that share it."""

    tensor: Tensor
    slots: list[Slot]

    @property
    def name(self) -> str:
        return self.slots[0].name

    def replace(self, tensor: Tensor) -> None:
        for slot in self.slots:
            setattr(slot.owner, slot.key, tensor)  # A recurrent layer keeps a list of its own.


def groups_in(module: nn.Module) -> list[Group]:
    """In the order of their last slots, since a tied output layer is read whole only there."""
    groups: dict[int, Group] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for table in tables_of(owner):
            for key, tensor in table.items():
                if tensor is not None:
                    group = groups.pop(id(tensor), None) or Group(tensor, [])
                    group.slots.append(Slot(f"{prefix}.{key}".lstrip("."), owner, table, key))
                    groups[id(tensor)] = group
    return list(groups.values())


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


def refuse_wrong_shape(name: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        raise MismatchError(
            f"{name!r} has shape {tuple(given.shape)} in the checkpoint, "
            f"and {tuple(own.shape)} in the model"
        )


def match(module: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensor for each name, as load_state_dict would choose and cast it. Its hooks run."""
    groups = groups_in(module)
    slots = {slot.name: group for group in groups for slot in group.slots}
    state = OrderedDict(_without_prefix(stored, [each.name for each in groups]))
    for name, tensor in state.items():
        if name in slots:
            _refuse_quantized(name, tensor, slots[name].tensor)
            refuse_wrong_shape(name, tensor, slots[name].tensor)
        elif is_extra_state(name):
            state[name] = read(tensor)

    matched: dict[str, Tensor] = {}
    try:
        absent = set(module.load_state_dict(state, strict=False, assign=True).missing_keys)
        for group in groups:
            for slot in group.slots:
                assigned = slot.table[slot.key]
                if assigned is not None and assigned is not group.tensor:
                    matched[slot.name] = assigned.detach().to(group.tensor.dtype)
    finally:
        for group in groups:
            group.replace(group.tensor)
    missing = [g.name for g in groups if all(slot.name in absent for slot in g.slots)]
    if missing:
        spare = [name for name in state if name not in slots]
        instead = f"; it has {listed(spare)}, which the model lacks" if spare else ""
        raise MismatchError(f"the checkpoint lacks {listed(missing)}{instead}")
    return matched


def _without_prefix(stored: Mapping[str, Tensor], names: Sequence[str]) -> Mapping[str, Tensor]:
    """A training script's file has the model under a key, such as "model" or "state_dict"."""
    if any(name in stored for name in names):
        return stored
    prefixes = {
        key.removesuffix(name) for name in names[:1] for key in stored if key.endswith(f".{name}")
    }
    if len(prefixes) != 1:
        return stored
    prefix = prefixes.pop()
    return {
        key.removeprefix(prefix): each for key, each in stored.items() if key.startswith(prefix)
    }


def _refuse_quantized(name: str, given: Tensor, own: Tensor) -> None:
    """A cast would turn codes into weights, without their scales."""
    is_code = not (given.is_floating_point() or given.is_complex()) or given.itemsize == 1
    is_weight = isinstance(own, nn.Parameter) and own.is_floating_point()
    if is_weight and is_code and given.dtype != own.dtype:
        raise MismatchError(
            f"{name!r} is {str(given.dtype).removeprefix('torch.')} in the checkpoint, and "
            f"{str(own.dtype).removeprefix('torch.')} in the model; "
            "quantized weights can't be streamed"
        )
