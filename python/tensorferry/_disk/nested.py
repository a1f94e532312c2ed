"""Walking over nested dicts, lists and tuples."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

# The keys and indices that lead to a value.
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


def leaves_of_kind(value: Any, kind: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, kind)]


def mapped(value: Any, change: Callable[[Route, Any], Any], route: Route = ()) -> Any:
    """A copy, with each leaf changed."""
    if isinstance(value, dict):
        result = value.copy()
        result.update((key, mapped(item, change, (*route, key))) for key, item in value.items())
        return result
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change, (*route, at)) for at, item in enumerate(value))
    return change(route, value)


def replaced(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with each leaf of one kind changed."""
    return mapped(value, lambda _, leaf: change(leaf) if isinstance(leaf, kind) else leaf)
