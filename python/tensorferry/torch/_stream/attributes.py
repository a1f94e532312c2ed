"""Tensors that a module holds in plain attributes, where no checkpoint reaches them.

torch computes with a tensor on the meta device in some operators, and gives garbage.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.modules import is_computed_by_hook, tables_of
from ..._disk.nested import leaves, mapped
from .slots import MismatchError, Slot, groups_in, listed


class _Attribute(NamedTuple):
    name: str
    owner: nn.Module
    key: str
    tensors: list[Tensor]


class Aliases:
    """Attributes that hold a parameter or a buffer once more, as a list of layers' weights does."""

    def __init__(self, module: nn.Module) -> None:
        """Refuses the other attributes that would be left without their values."""
        self._groups = groups_in(module)  # They keep the ids in use.
        self._slots: dict[int, Slot] = {id(each.tensor): each.slots[0] for each in self._groups}
        self._attributes = list(_attributes_in(module))
        storages = {_storage_of(each.tensor) for each in self._groups} - {None}
        lost = [
            attribute.name
            for attribute in self._attributes
            if any(
                id(each) not in self._slots and (each.is_meta or _storage_of(each) in storages)
                for each in attribute.tensors
            )
        ]
        if lost:
            raise MismatchError(
                f"no checkpoint can fill {listed(lost)}, which the model holds as neither a "
                "parameter nor a buffer; make such a tensor on a real device, or, if it is a view "
                "of a weight, in forward"
            )

    def follow(self) -> None:
        """Point them at what the slots hold now."""

        def current(_: object, value: object) -> object:
            slot = self._slots.get(id(value))
            return slot.table[slot.key] if slot else value

        for _, owner, key, tensors in self._attributes:
            if any(id(each) in self._slots for each in tensors):
                vars(owner)[key] = mapped(vars(owner)[key], current, whole=True)


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


def _attributes_in(module: nn.Module) -> Iterator[_Attribute]:
    for prefix, owner in module.named_modules():
        if isinstance(owner, nn.RNNBase):  # It renews its own list of weights.
            continue
        tables = tables_of(owner)
        for key, value in vars(owner).items():
            if is_computed_by_hook(owner, key) or any(value is table for table in tables):
                continue
            found = (leaf for _, leaf in leaves(value, whole=True) if isinstance(leaf, Tensor))
            if tensors := [each for each in found if each.numel()]:
                yield _Attribute(f"{prefix}.{key}".lstrip("."), owner, key, tensors)
