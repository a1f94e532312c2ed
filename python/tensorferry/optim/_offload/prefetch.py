"""State in batches: while one is in use, later ones are read and earlier ones written."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._disk.heap import HeapTrimmer
from ..._disk.nested import leaves_of_kind, replaced
from ..._disk.sharding import Sharding, local_shard, sharded_like
from ..._disk.storage import DiskStorage, host_bytes
from ..._disk.store import Memory, StoreBacking, is_padded, stored_size
from ..._disk.tensor import view_of, wrap
from ..._disk.view import View, bytes_of, is_dense, tensor_in
from ..._io.memory import PAGE
from ..._io.window import Window
from ..._native import Request, empty
from ..._torch_memory import engine_reaches
from .._base import storage_in
from .state import belongs_on_disk

_LARGEST_BATCH = 16 << 20
_BATCHES_IN_LIMIT = 8
_BATCHES_AHEAD = 4


class Item(NamedTuple):
    param: Tensor
    group: int
    places: list[int]  # In the group. More than one if it lists the parameter twice.
    size: int  # The memory that its state will take, or a guess.
    weight: int  # Decides where batches end. The same on every rank, for their collectives' sake.


class _Fetched(NamedTuple):
    on_disk: Tensor  # As `state` holds it.
    view: View
    memory: Memory


class Batch:
    def __init__(self, items: list[Item], backing: StoreBacking) -> None:
        self.items = items
        self.size = sum(item.size for item in items)
        self._backing = backing
        self._fetched: dict[int, _Fetched] = {}  # By the identity of the tensor on disk.
        # By that of the one in memory, with the address of what was read.
        self._lent: dict[int, tuple[Tensor, _Fetched, int]] = {}
        self.unwritten: list[tuple[DiskStorage, Memory]] = []

    def fetched_bytes(self) -> int:
        return sum(len(each.memory) for each in self._fetched.values())

    def start_reading(self, state: Mapping[Tensor, Any]) -> Iterator[Request]:
        """Host tensors share a buffer of huge pages, which goes with the last of them."""
        tensors = leaves_of_kind([state.get(item.param) for item in self.items], Tensor)
        wanted = [(t, view_of(local_shard(t))) for t in tensors if storage_in(self._backing, t)]
        total = sum(_in_pages(v.storage.nbytes) for _, v in wanted if _goes_by_host(v))
        rest = empty(total)[:]  # Not a tensor: with small state, torch's slicing outweighs the I/O.
        for tensor, view in wanted:
            size = stored_size(view.storage.nbytes)
            memory: Memory
            if _goes_by_host(view):
                memory, rest = rest[:size], rest[_in_pages(size) :]
            else:
                memory = torch.empty(size, dtype=torch.uint8, device=view.device)
            self._fetched[id(tensor)] = _Fetched(tensor, view, memory)
            yield from self._backing.start(view.storage, memory, writing=False)

    def lend(self, state: Any) -> Any:
        """A parameter's state in memory, once it has been read."""

        def in_memory(tensor: Tensor) -> Tensor:
            if not (fetched := self._fetched.pop(id(tensor), None)):
                return tensor
            _, view, memory = fetched
            read = _alone(memory, view.meta)
            lent = sharded_like(tensor, read.to(view.device))
            self._lent[id(lent)] = lent, fetched, read.data_ptr()
            return lent

        return replaced(state, Tensor, in_memory)

    def write_back(self, param: Tensor, state: Any) -> Any:
        """A parameter's state as it will be on disk. What was updated in place stays the same."""
        return replaced(state, Tensor, lambda t: self._put(t) if belongs_on_disk(t, param) else t)

    def _put(self, tensor: Tensor) -> Tensor:
        shard = local_shard(tensor).resolve_conj().resolve_neg()
        shard = shard if is_dense(shard) else shard.contiguous()
        _, old, address = self._lent.pop(id(tensor), (None, None, 0))
        if old and _layout(old.view.meta, old.view.device, old.on_disk) == _layout(
            shard, shard.device, tensor
        ):
            on_disk, storage = old.on_disk, old.view.storage
        else:
            storage = self._backing.allocate(shard.nbytes)
            view = View.over(storage, shard.dtype, shard.shape, shard.device, shard.stride())
            old, on_disk = None, sharded_like(tensor, wrap(view))
        if old and shard.data_ptr() == address:
            memory = old.memory
        elif is_padded(shard.nbytes):
            memory = host_bytes(stored_size(shard.nbytes))
            tensor_in(memory, shard).copy_(shard)
        else:
            memory = bytes_of(shard)
        self.unwritten.append((storage, memory))
        return on_disk


def _layout(shard: Tensor, device: torch.device, whole: Tensor) -> object:
    return shard.dtype, shard.shape, shard.stride(), device, Sharding.of(whole)


def _in_pages(size: int) -> int:
    return size + -size % PAGE


def _goes_by_host(view: View) -> bool:
    device = view.device
    return device.type == "cpu" or is_padded(view.storage.nbytes) or not engine_reaches(device)


def _alone(memory: Memory, like: Tensor) -> Tensor:
    """A tensor in this memory, whose storage holds nothing of its neighbours'."""
    if not like.numel():
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    if isinstance(memory, Tensor):
        return tensor_in(memory, like).detach()
    flat = torch.frombuffer(memory, dtype=like.dtype, count=like.numel())
    return flat.as_strided_(like.shape, like.stride())


def run_in_batches(
    items: Iterable[Item],
    state: Mapping[Tensor, Any],
    backing: StoreBacking,
    work: Callable[[Batch], None],
) -> None:
    """Call `work` on each batch in turn, once its state has been read.

    What it writes back is on disk when this returns. However it ends, no request is left running.
    """
    limit, heap = backing.scratch.memory_limit, HeapTrimmer()
    waiting = deque(Batch(each, backing) for each in _split(items, limit))
    reading: deque[Batch] = deque()

    def read_ahead() -> None:
        writes.retire_done()
        while waiting and len(reading) <= _BATCHES_AHEAD:
            # One batch may be of any size. A quarter of the limit is left for temporaries.
            sizes = [*writes.sizes, *(batch.size for batch in reading), waiting[0].size]
            if sum(sizes) - max(sizes) <= limit * 3 // 4:
                reading.append(waiting.popleft())
                reads.add(reading[-1].start_reading(state))
            elif reading:
                return
            else:
                writes.retire()

    def finish(batch: Batch) -> None:
        work(batch)
        requests = (r for each in batch.unwritten for r in backing.start(*each, writing=True))
        writes.add(requests, size=sum(len(memory) for _, memory in batch.unwritten))

    with Window(counted=False) as writes, Window(counted=False) as reads:
        while waiting or reading:
            read_ahead()
            reads.retire()
            read_ahead()
            finish(reading.popleft())
            heap.trim(sum(writes.sizes) + sum(batch.fetched_bytes() for batch in reading))
        writes.drain()


def _split(items: Iterable[Item], memory_limit: int) -> list[list[Item]]:
    most = min(memory_limit // _BATCHES_IN_LIMIT, _LARGEST_BATCH)
    batches: list[list[Item]] = []
    weight = 0
    for item in items:
        if not batches or weight + item.weight > most:
            batches.append([])
            weight = 0
        batches[-1].append(item)
        weight += item.weight
    return batches
