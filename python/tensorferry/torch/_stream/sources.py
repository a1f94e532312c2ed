"""How a tensor's values are made from a checkpoint's bytes. Nothing here reads them.

A source stands for values in row-major order. Slices are pushed down to the file wherever they
can be, so that one expert of a fused tensor costs only its own bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from ..._disk.tensor import DiskTensor, load
from ..._io.strides import dense_strides, spanned_items
from .blocks import CheckedBlock, Run

# Below this, it is quicker to read across the gaps and copy.
_SHORTEST_RUN = 32 << 10
_HALVES = torch.float16, torch.bfloat16

Shape = tuple[int, ...]


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


class Source(ABC):
    def __init__(self, dtype: torch.dtype, shape: Iterable[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self.nbytes = prod(self.shape) * dtype.itemsize

    @property
    def runs(self) -> Sequence[Run] | None:
        """Its bytes in order, if they need only be read. Otherwise it combines its inputs."""
        return None

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Source]: ...

    @abstractmethod
    def combine(self, values: list[Tensor]) -> Tensor: ...

    def to_read(self) -> list[Source]:
        """Those with runs, of which it is made."""
        if self.runs is not None:
            return [self]
        return [raw for each in self.inputs for raw in each.to_read()]

    def evaluate(self, read: Iterator[Tensor]) -> Tensor:
        """From the values of `to_read()`, which the result may share memory with."""
        if self.runs is not None:
            return next(read)
        return self.combine([each.evaluate(read) for each in self.inputs])

    def fill(self, read: Iterator[Tensor], target: Tensor) -> None:
        target.copy_(self.evaluate(read))

    def narrow(self, dim: int, start: int, length: int) -> Source:
        return self if length == self.shape[dim] else self._narrow(dim, start, length)

    def permute(self, order: Sequence[int]) -> Source:
        shape = [self.shape[dim] for dim in order]
        moved = [dim for dim in order if self.shape[dim] != 1]
        return self.reshape(shape) if moved == sorted(moved) else self._permute(order, shape)

    def reshape(self, shape: Sequence[int]) -> Source:
        return self if tuple(shape) == self.shape else self._reshape(shape)

    def cast(self, dtype: torch.dtype) -> Source:
        return self if dtype == self.dtype else Cast(self, dtype)

    def rows(self, ranges: Iterable[tuple[int, int]]) -> Source:
        """Each (start, length) of the first dimension."""
        return Joined([self.narrow(0, *each) for each in ranges], 0)

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        shape = _resized(self.shape, dim, length)
        return Computed(lambda x: x.narrow(dim, start, length), [self], self.dtype, shape, dim > 0)

    def _permute(self, order: Sequence[int], shape: Sequence[int]) -> Source:
        return Computed(lambda x: x.permute(*order), [self], self.dtype, shape, order[0] == 0)

    def _reshape(self, shape: Sequence[int]) -> Source:
        return Reshaped(self, shape)

    def _runs_by_slices(self, dims: int) -> list[Run] | None:
        """Of each slice of the outermost dimension, if that is among the first `dims`."""
        dim = next((dim for dim in range(dims) if self.shape[dim] > 1), None)
        if dim is None or self.nbytes < _SHORTEST_RUN * self.shape[dim]:
            return None
        return _end_to_end(self.narrow(dim, at, 1) for at in range(self.shape[dim]))


def _end_to_end(sources: Iterable[Source]) -> list[Run] | None:
    runs: list[Run] = []
    for source in sources:
        if source.runs is None:
            return None
        runs += source.runs
    return runs


class Stored(Source):
    """A strided tensor in a block. `start` counts bytes, and the strides count items."""

    def __init__(
        self,
        block: CheckedBlock,
        start: int,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        self._block, self._start = block, start
        self._strides = dense_strides(shape) if strides is None else strides

    def _is_contiguous(self) -> bool:
        both = zip(self.shape, self._strides, dense_strides(self.shape), strict=True)
        return not self.nbytes or all(size == 1 or own == dense for size, own, dense in both)

    @cached_property
    def runs(self) -> Sequence[Run] | None:
        if self._is_contiguous():
            return [Run(self._block, self._start, self.nbytes)]
        return self._runs_by_slices(len(self.shape) - 1)

    @property
    def inputs(self) -> Sequence[Source]:
        span = spanned_items(self.shape, self._strides)
        return [Stored(self._block, self._start, self.dtype, [span])]

    def combine(self, values: list[Tensor]) -> Tensor:
        return values[0].as_strided(self.shape, self._strides)

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        first = self._start + start * self._strides[dim] * self.dtype.itemsize
        shape = _resized(self.shape, dim, length)
        return Stored(self._block, first, self.dtype, shape, self._strides)

    def _permute(self, order: Sequence[int], shape: Sequence[int]) -> Source:
        strides = [self._strides[dim] for dim in order]
        return Stored(self._block, self._start, self.dtype, shape, strides)

    def _reshape(self, shape: Sequence[int]) -> Source:
        if self._is_contiguous():
            return Stored(self._block, self._start, self.dtype, shape)
        return super()._reshape(shape)


class Joined(Source):
    """As torch.cat, of parts that have one dtype."""

    def __init__(self, parts: Sequence[Source], dim: int) -> None:
        self._parts, self._dim = parts, dim
        self._starts = list(accumulate((part.shape[dim] for part in parts), initial=0))
        super().__init__(parts[0].dtype, _resized(parts[0].shape, dim, self._starts[-1]))

    @cached_property
    def runs(self) -> Sequence[Run] | None:
        if prod(self.shape[: self._dim]) <= 1:
            return _end_to_end(self._parts)
        return self._runs_by_slices(self._dim)

    @property
    def inputs(self) -> Sequence[Source]:
        return self._parts

    def combine(self, values: list[Tensor]) -> Tensor:
        return torch.cat(values, self._dim)

    def fill(self, read: Iterator[Tensor], target: Tensor) -> None:
        if self.runs is not None:
            return super().fill(read, target)
        for part, start in zip(self._parts, self._starts, strict=False):
            part.fill(read, target.narrow(self._dim, start, part.shape[self._dim]))

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        if dim != self._dim:
            return Joined([part.narrow(dim, start, length) for part in self._parts], self._dim)
        parts, starts = [], self._starts
        for at in range(bisect_right(starts, start) - 1, len(self._parts)):
            first, last = max(start, starts[at]), min(start + length, starts[at + 1])
            if first > last:
                break
            if first < last:
                parts.append(self._parts[at].narrow(dim, first - starts[at], last - first))
        return Joined(parts, dim) if parts else self._parts[0].narrow(dim, 0, 0)

    def _permute(self, order: Sequence[int], shape: Sequence[int]) -> Source:
        return Joined([part.permute(order) for part in self._parts], list(order).index(self._dim))


class Reshaped(Source):
    def __init__(self, inner: Source, shape: Sequence[int]) -> None:
        super().__init__(inner.dtype, shape)
        self._inner = inner

    @property
    def runs(self) -> Sequence[Run] | None:
        return self._inner.runs

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._inner]

    def combine(self, values: list[Tensor]) -> Tensor:
        return values[0].reshape(self.shape)

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        inner = self._inner
        if dim == 0 and self.nbytes and inner.shape:
            first, before = divmod(start * inner.shape[0], self.shape[0])
            count, after = divmod(length * inner.shape[0], self.shape[0])
            if not before and not after:
                return inner.narrow(0, first, count).reshape(_resized(self.shape, 0, length))
        return super()._narrow(dim, start, length)

    def _reshape(self, shape: Sequence[int]) -> Source:
        return self._inner.reshape(shape)


class Cast(Source):
    """It stays outermost, so that it writes straight to where the values are wanted."""

    def __init__(self, inner: Source, dtype: torch.dtype) -> None:
        super().__init__(dtype, inner.shape)
        self._inner = inner

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._inner]

    def combine(self, values: list[Tensor]) -> Tensor:
        return values[0].to(self.dtype)

    def fill(self, read: Iterator[Tensor], target: Tensor) -> None:
        target.copy_(self._inner.evaluate(read))

    def cast(self, dtype: torch.dtype) -> Source:
        """A widening in between changes no value, and would need memory outside the buffers."""
        is_exact = self._inner.dtype in _HALVES and self.dtype == torch.float32
        return self._inner.cast(dtype) if is_exact else super().cast(dtype)

    def rows(self, ranges: Iterable[tuple[int, int]]) -> Source:
        return Cast(self._inner.rows(ranges), self.dtype)

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        return Cast(self._inner.narrow(dim, start, length), self.dtype)

    def _permute(self, order: Sequence[int], shape: Sequence[int]) -> Source:
        return Cast(self._inner.permute(order), self.dtype)

    def _reshape(self, shape: Sequence[int]) -> Source:
        return Cast(self._inner.reshape(shape), self.dtype)


class Computed(Source):
    """Any function. If it goes `by_rows`, each row of the result needs that row of the inputs."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[Source],
        dtype: torch.dtype,
        shape: Sequence[int],
        by_rows: bool,
    ) -> None:
        super().__init__(dtype, shape)
        self._function, self._inputs, self._by_rows = function, inputs, by_rows

    @property
    def inputs(self) -> Sequence[Source]:
        return self._inputs

    def combine(self, values: list[Tensor]) -> Tensor:
        return self._function(*values)

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        if dim or not self._by_rows:
            return super()._narrow(dim, start, length)
        inputs = [each.narrow(0, start, length) for each in self._inputs]
        return Computed(self._function, inputs, self.dtype, _resized(self.shape, 0, length), True)


class Held(Source):
    """A tensor that exists already, in memory or as a DiskTensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self.tensor = tensor

    @property
    def inputs(self) -> Sequence[Source]:
        return []

    def combine(self, values: list[Tensor]) -> Tensor:
        return load([self.tensor])[0] if isinstance(self.tensor, DiskTensor) else self.tensor

    def _narrow(self, dim: int, start: int, length: int) -> Source:
        return Held(self.tensor.narrow(dim, start, length))

    def _permute(self, order: Sequence[int], shape: Sequence[int]) -> Source:
        return Held(self.tensor.permute(*order))

    def _reshape(self, shape: Sequence[int]) -> Source:
        is_same_order = [n for n in shape if n != 1] == [n for n in self.shape if n != 1]
        if is_same_order or self.tensor.is_contiguous():
            return Held(self.tensor.view(tuple(shape)))
        return super()._reshape(shape)
