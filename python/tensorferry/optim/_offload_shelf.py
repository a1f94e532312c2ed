"""Moving single tensors of an optimizer's state to a store and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import dtensor_around
from .._native import Request, Store, empty
from ._swapping import is_sharded, local_shard

if TYPE_CHECKING:
    from .._native import _Memory

_PAGE = 4096
# A small tensor is padded to whole pages, so that writing it needs no read first.
_LARGEST_PADDED = 256 << 10

# The keys and indices that lead from a parameter's state to a value in it.
Route = tuple[Hashable, ...]


def leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*route, key))
    elif type(value) in (list, tuple):
        for index, item in enumerate(value):
            yield from leaves(item, (*route, index))
    else:
        yield route, value


def mapped(value: Any, change: Callable[[Route, Any], Any], route: Route = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with each leaf changed."""
    if isinstance(value, dict):
        result = value.copy()
        result.update((key, mapped(item, change, (*route, key))) for key, item in value.items())
        return result
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change, (*route, at)) for at, item in enumerate(value))
    return change(route, value)


def can_swap(value: object) -> bool:
    """Whether it is a dense tensor, and more than a scalar such as a step count."""
    return (
        isinstance(value, Tensor)
        and (type(value) is Tensor or is_sharded(value))
        and value.dim() > 0
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


class Sharding(NamedTuple):
    """What makes a DTensor of a local shard."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Any) -> Sharding | None:
        if not is_sharded(tensor):
            return None
        return Sharding(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())

    def around(self, shard: Tensor) -> Tensor:
        return dtensor_around(shard, self.mesh, self.placements, self.shape, self.stride)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Swapped:
    """Takes the place, in an optimizer's state, of a tensor that is on disk."""

    key: int
    stored_bytes: int
    lead: int  # Where in a page it started. Reading it back to the same place needs no copy.
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of the local shard.
    stride: tuple[int, ...]
    device: torch.device
    sharding: Sharding | None

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor of shape {self.shape} on disk>"


class Arrival(NamedTuple):
    """A tensor that is being read, and the memory that it is read into."""

    swapped: Swapped
    memory: _Memory
    shard: Tensor
    request: Request

    def tensor(self) -> Tensor:
        """The tensor as it was put away, once the request has finished."""
        shard = self.shard.to(self.swapped.device)
        return self.swapped.sharding.around(shard) if self.swapped.sharding else shard


def _in_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _is_padded(size: int) -> bool:
    return size <= _LARGEST_PADDED


def _is_reached_directly(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and torch.version.hip is None and not _is_padded(size)


def _flat(shard: Tensor) -> Tensor:
    return shard.as_strided((shard.numel(),), (1,))


def _is_dense(shard: Tensor) -> bool:
    """Whether its elements fill one run of memory, in whatever order of the axes."""
    if shard.is_contiguous():
        return True
    return shard.permute(sorted(range(shard.dim()), key=shard.stride, reverse=True)).is_contiguous()


def _are_the_same(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)


def _over(memory: Any, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    if count := math.prod(shape):
        return torch.frombuffer(memory, dtype=dtype, count=count).as_strided(shape, stride).detach()
    return torch.empty_strided(shape, stride, dtype=dtype, device="cpu")


class Shelf:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._keys = itertools.count()

    def fetch(self, wanted: Sequence[Swapped]) -> Iterator[Arrival]:
        """Start reading. Host tensors share a buffer of huge pages, which goes with the last."""
        on_host = [s for s in wanted if not _is_reached_directly(s.device, s.stored_bytes)]
        rest = memoryview(empty(sum(_in_pages(s.lead + s.stored_bytes) for s in on_host)))
        for each in wanted:
            memory: _Memory
            if _is_reached_directly(each.device, each.stored_bytes):
                shard = torch.empty_strided(
                    each.shape, each.stride, dtype=each.dtype, device=each.device
                )
                memory = _flat(shard)
            else:
                end = each.lead + each.stored_bytes
                memory, rest = rest[each.lead : end], rest[_in_pages(end) :]
                shard = _over(memory, each.dtype, each.shape, each.stride)
            yield Arrival(each, memory, shard, self.store.get(each.key, memory))

    def stow(self, tensor: Tensor, earlier: Arrival | None = None) -> tuple[Swapped, Request]:
        """Start writing a tensor, in the place of an earlier one if there was one."""
        shard = local_shard(tensor).detach()
        if not _is_dense(shard):
            shard = shard.contiguous()
        size = shard.nbytes
        memory: _Memory
        if not _is_padded(size):
            memory = _flat(shard)
        elif earlier and _are_the_same(shard, earlier.shard):
            memory, size = earlier.memory, earlier.swapped.stored_bytes
        else:
            size = _in_pages(size)
            memory = empty(size)
            _over(memory, shard.dtype, shard.shape, shard.stride()).copy_(shard)
        key = earlier.swapped.key if earlier else next(self._keys)
        swapped = Swapped(
            key,
            size,
            shard.data_ptr() % _PAGE if shard.is_cpu and not _is_padded(size) else 0,
            shard.dtype,
            tuple(shard.shape),
            shard.stride(),
            shard.device,
            Sharding.of(tensor),
        )
        return swapped, self.store.put(key, memory)

    def keep_only(self, states: Iterable[object]) -> None:
        """Free the disk space of every tensor that is not in one of these states."""
        kept = {leaf.key for s in states for _, leaf in leaves(s) if isinstance(leaf, Swapped)}
        for key in self.store:
            if key not in kept:
                del self.store[key]
