"""AdamW's state on disk, by torch parameter: the thin layer over ferry_adamw."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ... import _native
from ..._disk import masters
from ..._disk.access import DEFERRING_SIGNALS
from ..._disk.sharding import local_shard, sharded_like
from ..._disk.storage import Backing, DiskStorage, Span, locked
from ..._disk.store import Swap
from ..._disk.tensor import DiskTensor, fill, take_over, view_of, wrap
from ..._disk.view import View, move_to_scratch
from ..._io.window import Window
from ..._native import Guard
from .._base import REMEDY, SUBJECT
from .._on_disk import storages_of
from .bounce import gather
from .prefetch import Buffers

if TYPE_CHECKING:
    from ..._native import _Range

# These mirror the enums of tensorferry.h.
PARTS = {"exp_avg": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 2, "master_weight": 3}
FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
AMSGRAD, MAXIMIZE, FORGET = 1, 2, 4
# By the name of its encoding in C.
STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


@dataclass(eq=False)
class Slot:
    """The room for one parameter's state."""

    number: int
    elements: int
    # Its latest owner, if its masters are kept as remainders: what the weights lack of them.
    param: Tensor | None
    # The parts that may not be zeros, each with its storage unless no tensor has that any more.
    parts: dict[str, weakref.ref[DiskStorage]] = field(default_factory=dict)

    def weights(self) -> Tensor | None:
        """What its remainders belong to, unless that has been replaced by something else."""
        if self.param is None:
            return None
        shard: Tensor = local_shard(self.param).detach()
        fits = shard.numel() == self.elements and shard.dtype in FLOAT_TYPES and not shard.is_meta
        return shard if fits else None


def float_type(tensor: Tensor, role: str) -> int:
    if tensor.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{role} must be float32, bfloat16 or float16, not {tensor.dtype}; "
            "offload(torch.optim.AdamW(...)) takes other dtypes"
        )
    if tensor.layout is not torch.strided:
        raise TypeError(f"{role} must be dense, not {tensor.layout}")
    return FLOAT_TYPES[tensor.dtype]


def slot_of(key: str, tensor: Tensor) -> Slot | None:
    """For all of a pipeline's storage: its slot, if it is that part just as a step would use it."""
    view = view_of(local_shard(tensor))
    slot, part = view.storage.key
    is_as_made = view.meta.dtype is torch.float32 and view.meta.is_contiguous()
    return slot if part == key and is_as_made else None


class Pipeline(Backing):
    """A storage's key is its slot, and the name of a part."""

    def __init__(self, swap: Swap, state_dtype: str) -> None:
        super().__init__(swap, SUBJECT, REMEDY)
        self.state_dtype = state_dtype
        # The last quarter is for weights and gradients on their way, or for two batches.
        limit = min(swap.memory_limit, 1 << 62) // 4 * 3
        self._new_native = partial(_native.AdamW, swap.store, limit, torch.get_num_threads())
        self.native = self._new_native()
        self.buffers = Buffers(limit // 3)
        self.slots: dict[Tensor, Slot] = {}
        self._all_slots: list[Slot] = []

    def admit(self, params: Iterable[tuple[Tensor, int]]) -> None:
        """Reserve room for those that have none, given each with its flags."""
        wanted: dict[Tensor, int] = defaultdict(int)
        for param, flags in params:
            wanted[param] |= flags
        kinds = defaultdict(list)
        new = [
            param
            for param in wanted
            if param not in self.slots or self.slots[param].elements != local_shard(param).numel()
        ]
        # A step goes in this order, and the next pass follows it. Biases and norms are often a
        # group of their own, and the first layer needs its own.
        for param in sorted(new, key=lambda each: isinstance(each, DiskTensor) and each.dim() > 1):
            flags = wanted[param] & AMSGRAD
            kind = float_type(param, "a parameter"), flags, self._encoding_for(param)
            kinds[kind].append((param, local_shard(param).numel()))
        for kind, members in kinds.items():
            first = self.native.add([elements for _, elements in members], *kind)
            for number, (param, elements) in enumerate(members, first):
                self._all_slots.append(
                    Slot(number, elements, None if kind[2] == "float32" else param)
                )
                self.slots[param] = self._all_slots[-1]

    def _encoding_for(self, param: Tensor) -> str:
        """Weights on disk are written at every step, so their masters don't repeat their bits."""
        is_on_disk = isinstance(local_shard(param), DiskTensor)
        if self.state_dtype == "float32" and is_on_disk and param.dtype is torch.bfloat16:
            return "float32 with remainders"
        return self.state_dtype

    def hand_over(self, owners: Mapping[Slot, Tensor]) -> None:
        if any(self.slots.get(param) is not slot for slot, param in owners.items()):
            kept = {param: slot for param, slot in self.slots.items() if slot not in owners}
            self.slots = kept | {param: slot for slot, param in owners.items()}
            for slot, param in owners.items():
                slot.param = None if slot.param is None else param

    def keep_only(self, params: Iterable[Tensor]) -> bool:
        """Let go of all other parameters, and start afresh if most of the room is now unused.

        Says whether it did. The tensors that were here have then moved elsewhere.
        """
        wanted = set(map(id, params))
        if not wanted.issuperset(map(id, self.slots)):
            self.slots = {param: slot for param, slot in self.slots.items() if id(param) in wanted}
            for slot in self._all_slots:
                if slot.param is not None and id(slot.param) not in wanted:
                    slot.param = torch.empty(0, device="cpu")
        if len(self.slots) == len(self._all_slots):
            return False
        used = sum(slot.elements for slot in self.slots.values())
        if 2 * used >= sum(slot.elements for slot in self._all_slots):
            return False
        self.vacate((slot, key) for slot in self._all_slots for key in slot.parts)
        self.native, self.slots, self._all_slots = self._new_native(), {}, []
        return True

    def tensor_for(self, param: Tensor, key: str) -> Tensor:
        """Over a part that has been vacated."""
        slot, shard = self.slots[param], local_shard(param)
        storage = DiskStorage(self, (slot, key), 4 * slot.elements)
        slot.parts[key] = weakref.ref(storage)
        return sharded_like(
            param, wrap(View.over(storage, torch.float32, shard.shape, shard.device))
        )

    def vacate(self, parts: Iterable[tuple[Slot, str]], *, keep_values: bool = True) -> None:
        """Before parts are put to new use. A tensor that someone still holds moves elsewhere."""
        found = (slot.parts[key]() for slot, key in parts if key in slot.parts)
        held = [each for each in found if each is not None and each.backing is self]
        if keep_values:
            move_to_scratch(held)
            return
        for storage in held:
            storage.swap_with(self.scratch.allocate(storage.nbytes))
            storage.backing.integrity.spoil("its optimizer's step or load failed")

    def assign(
        self, sources: Mapping[tuple[Tensor, str], Tensor]
    ) -> dict[tuple[Tensor, str], Tensor]:
        """Copy a shard to each (parameter, part), and give the tensors that are there now."""
        self.vacate((self.slots[param], key) for param, key in sources)
        made = {where: self.tensor_for(*where) for where in sources}
        fill([(view_of(local_shard(made[where])), sources[where]) for where in sources])
        return made

    def take_over(self, param: Tensor, key: str, assigned: Tensor, copy: Tensor) -> Tensor:
        """As the function, for a part that assign() has just filled."""
        kept = take_over(assigned, copy)
        self.slots[param].parts[key] = weakref.ref(view_of(local_shard(kept)).storage)
        return kept

    def reset(self, *, keep_values: bool) -> None:
        parts = [(slot, key) for slot in self._all_slots for key in slot.parts]
        self.vacate(parts, keep_values=keep_values)
        self.native.reset()
        for slot in self._all_slots:
            slot.parts.clear()

    def read(self, spans: Sequence[Span], window: Window) -> None:
        """At once: the C side reads ahead by itself."""
        for storage, offset, memory in spans:
            slot, part = storage.key
            if part == masters.KEY and slot.param is not None:
                if (weights := slot.weights()) is None:
                    memory.zero_()
                else:
                    with locked(storages_of([weights])):
                        gather(weights, offset // 4, memory.view(torch.float32))
        with Guard(DEFERRING_SIGNALS):  # A handler's save would need the pipeline too.
            self.native.read(_ranges(spans))

    def write(self, spans: Sequence[Span]) -> None:
        self.native.write(_ranges(spans))


def _ranges(spans: Sequence[Span]) -> list[_Range]:
    ranges: list[_Range] = []
    for storage, offset, memory in spans:
        slot, part = storage.key
        weight_type = 0 if slot.param is None else FLOAT_TYPES.get(slot.param.dtype, 0)
        ranges.append((slot.number, PARTS[part], offset // 4, memory, weight_type))
    return ranges
