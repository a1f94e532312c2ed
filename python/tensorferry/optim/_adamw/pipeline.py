"""AdamW's state on disk, by torch parameter: the thin layer over ferry_adamw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._native import Guard, Store
from .._access import DEFERRING_SIGNALS
from .._swapping import local_shard
from .bounce import Bounce, is_plain

if TYPE_CHECKING:
    from ..._native import AdamW as Pipeline
    from ..._native import _Range, _Settings, _Update
else:
    from ..._native import AdamW as Pipeline

# These mirror the enums of tensorferry.h.
PARTS = {"exp_avg": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 2, "master_weight": 3}
FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
AMSGRAD, MAXIMIZE, FORGET = 1, 2, 4

_SMALLEST_BATCH, _LARGEST_BATCH = 1 << 20, 64 << 20


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stored:
    """Takes the place, in the optimizer's state, of an array that is on disk."""

    number: int  # of its Place

    def __repr__(self) -> str:
        return "<torch.float32 tensor on disk>"


@dataclass(eq=False)
class Place:
    number: int
    elements: int
    parts: dict[str, Stored] = field(default_factory=dict)  # those filled by a step or a load

    def mark_filled(self, key: str) -> Stored:
        self.parts[key] = Stored(self.number)
        return self.parts[key]


class Update(NamedTuple):
    param: Tensor
    values: Tensor  # this rank's shard, as is the gradient
    gradient: Tensor
    step: int
    flags: int
    settings: "_Settings"


class Array(NamedTuple):
    """One tensor of state, which a state dict holds as ["state"][position][key]."""

    param: Tensor
    position: Any
    key: str


class Window(NamedTuple):
    """Host memory for an array's elements from `first` on."""

    array: Array
    first: int
    floats: Tensor


def float_type(tensor: Tensor, role: str) -> int:
    if tensor.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{role} must be float32, bfloat16 or float16, not {tensor.dtype}; "
            "offload(torch.optim.AdamW(...)) takes other dtypes"
        )
    if tensor.layout is not torch.strided:
        raise TypeError(f"{role} must be dense, not {tensor.layout}")
    return FLOAT_TYPES[tensor.dtype]


class DiskState:
    def __init__(self, swap_dir: Any, memory_limit: int) -> None:
        # The last quarter is for the bounce buffers, or for a batch and its converted copy.
        self._batch_bytes = min(max(memory_limit // 12, _SMALLEST_BATCH), _LARGEST_BATCH)
        self._pipeline = Pipeline(
            Store(swap_dir), min(memory_limit, 1 << 62) // 4 * 3, torch.get_num_threads()
        )
        self.places: dict[Tensor, Place] = {}
        self._numbered: dict[int, Place] = {}

    def admit(self, params: Iterable[tuple[Tensor, int]]) -> None:
        """Reserve room for those that have none, given each with its flags."""
        wanted: dict[Tensor, int] = defaultdict(int)
        for param, flags in params:
            wanted[param] |= flags
        kinds = defaultdict(list)
        for param, flags in wanted.items():
            elements = local_shard(param).numel()
            if param not in self.places or self.places[param].elements != elements:
                kinds[float_type(param, "a parameter"), flags & AMSGRAD].append((param, elements))
        for kind, members in kinds.items():
            first = self._pipeline.add([elements for _, elements in members], *kind)
            for number, (param, elements) in enumerate(members, first):
                self.places[param] = self._numbered[number] = Place(number, elements)

    def place_of(self, key: str, stored: Stored) -> Place | None:
        """None if it is another optimizer's or another key's, or its array is overwritten."""
        place = self._numbered.get(stored.number)
        return place if place and place.parts.get(key) is stored else None

    def hand_over(self, owners: Mapping[Place, Tensor]) -> None:
        if any(self.places.get(param) is not place for place, param in owners.items()):
            kept = {param: place for param, place in self.places.items() if place not in owners}
            self.places = kept | {param: place for place, param in owners.items()}

    def step(self, updates: Sequence[Update]) -> None:
        items: list[_Update] = []
        bounced = {}
        for index, (param, values, gradient, step, flags, settings) in enumerate(updates):
            direct = is_plain(values) and is_plain(gradient)
            if not direct:
                bounced[index] = values, gradient
            items.append(
                (
                    self.places[param].number,
                    step,
                    values if direct else None,
                    FLOAT_TYPES[values.dtype],
                    gradient if direct else None,
                    FLOAT_TYPES[gradient.dtype],
                    flags,
                    settings,
                )
            )
        self._pipeline.step(items, Bounce(self._pipeline.chunk_elements(), bounced))
        for update in updates:
            place = self.places[update.param]
            if update.flags & FORGET:
                place.parts.clear()
            keys = ["exp_avg", "exp_avg_sq"]
            if update.flags & AMSGRAD:
                keys.append("max_exp_avg_sq")
            if update.values.dtype is not torch.float32:
                keys.append("master_weight")
            for key in keys:
                if key not in place.parts:
                    place.mark_filled(key)

    def is_sound(self) -> bool:
        return self._pipeline.is_sound()

    def reset(self) -> None:
        self._pipeline.reset()
        for place in self._numbered.values():
            place.parts.clear()

    def batches(self, arrays: Iterable[Array]) -> Iterator[list[Window]]:
        """Cover the arrays with windows. Every batch uses the same memory."""
        buffer = torch.empty(self._batch_bytes // 4, dtype=torch.float32, device="cpu")
        batch, free = [], buffer
        for array in arrays:
            first, elements = 0, self.places[array.param].elements
            while first < elements:
                count = min(elements - first, len(free))
                batch.append(Window(array, first, free[:count]))
                first, free = first + count, free[count:]
                if not len(free):
                    yield batch
                    batch, free = [], buffer
        if batch:
            yield batch

    def read(self, windows: Iterable[Window]) -> None:
        with Guard(DEFERRING_SIGNALS):  # A handler's save would need the pipeline's buffers too.
            self._pipeline.read(self._ranges(windows))

    def write(self, windows: Iterable[Window]) -> None:
        self._pipeline.write(self._ranges(windows))

    def _ranges(self, windows: Iterable[Window]) -> list["_Range"]:
        return [
            (self.places[array.param].number, PARTS[array.key], first, floats)
            for array, first, floats in windows
        ]
