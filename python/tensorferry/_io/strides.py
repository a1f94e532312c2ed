"""The arithmetic of strided arrays. Strides count items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

Index = tuple[slice, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """With no gaps. `order` lists the dimensions from the outermost, and is row-major if None."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def spanned_items(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many items lie from the first to the last."""
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if all(shape) else 0


def cut(shape: Sequence[int], most: int, strides: Sequence[int] | None = None) -> Iterator[Index]:
    """Cover an array, in row-major order, with blocks that each span at most `most` items."""
    strides = dense_strides(shape) if strides is None else strides
    if spanned_items(shape, strides) <= most:
        yield from [()] * all(shape)
    elif (row := spanned_items(shape[1:], strides[1:])) > most:
        for at in range(shape[0]):
            yield from ((slice(at, at + 1), *rest) for rest in cut(shape[1:], most, strides[1:]))
    else:
        rows = (most - row) // strides[0] + 1
        yield from ((slice(at, at + rows),) for at in range(0, shape[0], rows))
