"""AdamW's state on disk, by torch parameter: the thin layer over ferry_adamw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._store import Store
from ._adamw_bounce import Bounce, is_plain
from ._swapping import local_shard

if TYPE_CHECKING:
    from .._native import AdamW as Pipeline
    from .._native import _Range, _Settings, _Update
else:
    from .._native import AdamW as Pipeline

# These mirror the enums of tensorferry.h.
PARTS = {"exp_avg": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 2, "master_weight": 3}
FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
AMSGRAD, MAXIMIZE, FORGET = 1, 2, 4

_SMALLEST_BATCH, _LARGEST_BATCH = 1 << 20, 64 << 20


@dataclass
class Place:
    number: int
    elements: int
    keys: frozenset[str] = frozenset()  # the parts that a step or a load has filled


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

    def admit(self, params: Iterable[tuple[Tensor, int]]) -> None:
        """Reserve room for those that have none, given each with its flags."""
        kinds = defaultdict(list)
        for param, flags in params:
            elements = local_shard(param).numel()
            if param not in self.places or self.places[param].elements != elements:
                kinds[float_type(param, "a parameter"), flags & AMSGRAD].append((param, elements))
        for kind, members in kinds.items():
            first = self._pipeline.add([elements for _, elements in members], *kind)
            for number, (param, elements) in enumerate(members, first):
                self.places[param] = Place(number, elements)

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
            keys = {"exp_avg", "exp_avg_sq"}
            if update.flags & AMSGRAD:
                keys.add("max_exp_avg_sq")
            if update.values.dtype is not torch.float32:
                keys.add("master_weight")
            place.keys = frozenset(keys if update.flags & FORGET else keys | place.keys)

    def is_sound(self) -> bool:
        return self._pipeline.is_sound()

    def reset(self) -> None:
        self._pipeline.reset()
        for place in self.places.values():
            place.keys = frozenset()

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
        self._pipeline.read(self._ranges(windows))

    def write(self, windows: Iterable[Window]) -> None:
        self._pipeline.write(self._ranges(windows))

    def _ranges(self, windows: Iterable[Window]) -> list["_Range"]:
        return [
            (self.places[array.param].number, PARTS[array.key], first, floats)
            for array, first, floats in windows
        ]
