"""Walking over nested dicts, lists, tuples and deques, and tensors that are made of others."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .._compat.tensors import is_composite, parts_of, with_parts

# The keys and indices that lead to a value.
Route = tuple[Hashable, ...]


def leaves(value: Any, route: Route = (), *, whole: bool = False) -> Iterator[tuple[Route, Any]]:
    """With `whole`, a composite tensor is a leaf. Otherwise its parts are."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*route, key), whole=whole)
    elif type(value) in (list, tuple, deque):
        for index, item in enumerate(value):
            yield from leaves(item, (*route, index), whole=whole)
    elif not whole and is_composite(value):
        yield from leaves(parts_of(value), route)
    else:
        yield route, value


def leaves_of_kind(value: Any, kind: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, kind)]


def mapped(
    value: Any, change: Callable[[Route, Any], Any], route: Route = (), *, whole: bool = False
) -> Any:
    """A copy, with each leaf changed."""
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            result[key] = mapped(item, change, (*route, key), whole=whole)
        return result
    if type(value) in (list, tuple, deque):
        items = (mapped(item, change, (*route, at), whole=whole) for at, item in enumerate(value))
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    if not whole and is_composite(value):
        return with_parts(value, mapped(parts_of(value), change, route))
    return change(route, value)


def replaced(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with each leaf of one kind changed."""
    return mapped(value, lambda _, leaf: change(leaf) if isinstance(leaf, kind) else leaf)
