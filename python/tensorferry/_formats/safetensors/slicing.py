"""Reading part of a row-major tensor, touching only the pages that hold it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from ..._io.memory import PAGE
from ..._io.whole_file import wait_or_cancel
from ..._native import File, empty

_MOST_SCRATCH = 16 << 20
_MOST_RUNS = 1 << 14
_EVERYTHING = slice(None)

# The positions wanted along each axis, ascending.
Box = list[range | list[int]]
Gather = Callable[[memoryview, memoryview, Sequence[int], Sequence[int]], None]


def some_rows(index: Any, shape: Sequence[int]) -> tuple[int, int, Sequence[int]] | None:
    """The first, the count and their shape, if `index` picks a run of rows, but not all or none."""
    if type(index) is tuple and 0 < len(index) <= len(shape):
        for term in index[1:]:
            if type(term) is not slice or term != _EVERYTHING:
                return None
        index = index[0]
    if type(index) is slice and shape:
        first, end, step = index.indices(shape[0])
        if step == 1 and 0 < end - first < shape[0]:
            return first, end - first, (end - first, *shape[1:])
    elif type(index) is int and shape and shape[0] > 1 and -shape[0] <= index < shape[0]:
        return index % shape[0], 1, shape[1:]
    return None


def select(index: Any, shape: Sequence[int], strides: Sequence[int]) -> tuple[Box, Any]:
    """The box that holds all that `index` picks, and the index that picks it from the box."""
    given = index if isinstance(index, tuple) else (index,)
    terms = [_plain(term) for term in given]
    box: Box = [range(length) for length in shape]
    if any(term is NotImplemented for term in terms):
        return box, index
    if sum(term is Ellipsis for term in terms) > 1:
        raise IndexError("an index can have only one ellipsis")
    named = sum(term is not None and term is not Ellipsis for term in terms)
    if named > len(shape):
        raise IndexError(f"too many indices for a tensor of {len(shape)} dimensions")

    remainder = []
    axis = 0
    for term in terms:
        if term is Ellipsis:
            axis += len(shape) - named
        elif term is not None:
            box[axis], term = _select_on_axis(term, shape[axis], strides[axis])
            axis += 1
        remainder.append(term)
    # With an ellipsis, NumPy gives an array and not a scalar.
    return box, tuple(remainder if Ellipsis in terms else [*remainder, Ellipsis])


def _plain(term: Any) -> Any:
    """An index's term in built-in types, or NotImplemented for masks and the like."""
    if term is None or term is Ellipsis or isinstance(term, slice):
        return term
    if hasattr(term, "tolist"):
        if "uint8" in str(getattr(term, "dtype", "")):  # A mask, to torch.
            return NotImplemented
        term = term.tolist()
    if type(term) is int or (type(term) is list and term and all(type(i) is int for i in term)):
        return term
    return NotImplemented


def _select_on_axis(
    term: int | slice | list[int], length: int, stride: int
) -> tuple[range | list[int], Any]:
    if isinstance(term, slice):
        chosen = range(length)[term]
        if chosen.step < 0:
            return chosen[::-1], slice(None, None, -1)
        return chosen, slice(None)
    positions = term if isinstance(term, list) else [term]
    for position in positions:
        if not -length <= position < length:
            raise IndexError(f"index {position} is out of bounds for an axis of size {length}")
    positions = [position % length for position in positions]
    first, last = min(positions), max(positions)
    if isinstance(term, int):
        return range(first, first + 1), 0
    if stride < PAGE:
        return range(first, last + 1), [position - first for position in positions]
    distinct = sorted(set(positions))
    places = {position: place for place, position in enumerate(distinct)}
    return distinct, [places[position] for position in positions]


class _Plan(NamedTuple):
    """A box as runs of the file: one for each position along the outer axes."""

    box: Box
    outer_axes: int
    run_size: int
    runs: int
    size: int  # Of the items wanted. Runs also cover gaps of less than a page between them.


def read_box(
    file: File,
    offset: int,
    strides: Sequence[int],
    item_size: int,
    box: Box,
    into: memoryview,
    gather: Gather,
) -> None:
    """Fill `into` with a box that is not empty, from the tensor at `offset`."""
    scratch = None
    for plan in _bounded_plans(box, strides, item_size):
        part, into = into[: plan.size], into[plan.size :]
        if plan.runs * plan.run_size == plan.size:
            _read_runs(file, offset, strides, plan, part)
            continue
        scratch = scratch or memoryview(empty(min(_MOST_SCRATCH, _span(box, strides, item_size))))
        _read_runs(file, offset, strides, plan, scratch)
        inner = list(zip(plan.box, strides, strict=True))[plan.outer_axes :]
        shape = [plan.runs, *(len(chosen) for chosen, _ in inner if len(chosen) > 1)]
        pitches = [plan.run_size, *(_pitch(c, stride) for c, stride in inner if len(c) > 1)]
        gather(part, scratch, shape, pitches)


def _span(box: Box, strides: Sequence[int], item_size: int) -> int:
    return item_size + sum(map(operator.mul, (c[-1] - c[0] for c in box), strides))


def _pitch(chosen: Sequence[int], stride: int) -> int:
    return (chosen[1] - chosen[0]) * stride


def _plan(box: Box, strides: Sequence[int], item_size: int) -> _Plan:
    outer_axes, run_size = len(box), item_size
    for chosen, stride in zip(reversed(box), reversed(strides), strict=True):
        if len(chosen) > 1:
            if isinstance(chosen, list) or _pitch(chosen, stride) - run_size >= PAGE:
                break
            run_size += (len(chosen) - 1) * _pitch(chosen, stride)
        outer_axes -= 1
    lengths = [len(chosen) for chosen in box]
    return _Plan(box, outer_axes, run_size, prod(lengths[:outer_axes]), item_size * prod(lengths))


def _bounded_plans(box: Box, strides: Sequence[int], item_size: int) -> Iterator[_Plan]:
    """Halve the box, in row-major order, until each part is small enough to read at once."""
    plan = _plan(box, strides, item_size)
    if plan.runs <= _MOST_RUNS and plan.runs * plan.run_size <= max(plan.size, _MOST_SCRATCH):
        yield plan
        return
    axis = next(axis for axis, chosen in enumerate(box) if len(chosen) > 1)
    middle = len(box[axis]) // 2
    for half in (box[axis][:middle], box[axis][middle:]):
        yield from _bounded_plans([*box[:axis], half, *box[axis + 1 :]], strides, item_size)


def _read_runs(
    file: File, offset: int, strides: Sequence[int], plan: _Plan, into: memoryview
) -> None:
    starts = [offset]
    for axis, (chosen, stride) in enumerate(zip(plan.box, strides, strict=True)):
        positions = chosen if axis < plan.outer_axes else chosen[:1]
        starts = [start + position * stride for start in starts for position in positions]
    size = plan.run_size
    pairs = [(into[run * size : (run + 1) * size], start) for run, start in enumerate(starts)]
    wait_or_cancel(file.read_many(pairs))
