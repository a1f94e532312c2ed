"""The tensors and the plain values in the outline of a torch pickle, under dotted names."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._compat import pickles
from ..._errors import FormatError
from ..contents import NOT_UNICODE
from ..safetensors.dtypes import BITS, NAMES
from .outline import Inert, Storage, children, outline

_CODES = {f"torch.{name}": code for code, name in (NAMES | {"F4": "float4_e2m1fn_x2"}).items()}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_MOST_DEPTH = 100
_MOST_DIMENSIONS = 64
# A pickle can use one list many times over, at every level. Real ones stay far below this.
_WORK_PER_BYTE, _LEAST_WORK = 32, 1 << 20


class View(NamedTuple):
    """A dense tensor in a record. The offset and the strides count items."""

    record: str
    dtype: str  # As safetensors names it.
    item_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    sign_bytes: int


class Unsupported(NamedTuple):
    what: str


# A str is a plain value: itself, or else its JSON.
Leaf = View | str | Unsupported


def flatten(pickled: bytes | memoryview, label: str, name: str = "") -> list[tuple[str, Leaf]]:
    """`name` is that of the whole."""
    flattener = _Flattener(label, _LEAST_WORK + _WORK_PER_BYTE * len(pickled))
    return list(flattener.leaves(name, outline(pickled, label), ()))


def describe_dtype(named: object) -> tuple[str, int] | Unsupported:
    """The safetensors dtype and the item size, for a torch dtype in an outline."""
    name = named if isinstance(named, str) else _maker(named)
    if code := _CODES.get(pickles.STORAGE_DTYPES.get(name, name)):
        return code, max(1, BITS[code] // 8)
    return Unsupported(
        f"a tensor of {pickles.STORAGE_DTYPES.get(name, name) or 'an unknown dtype'}"
    )


def sizes_in(node: object) -> tuple[int, ...] | None:
    """The numbers in a tuple or a torch.Size, if they can be a shape or its strides."""
    match node:
        case Inert(maker="torch.Size", arguments=(numbers,)):
            node = numbers
    if isinstance(node, tuple | list) and len(node) <= _MOST_DIMENSIONS:
        return tuple(node) if all(type(n) is int and 0 <= n < 1 << 60 for n in node) else None
    return None


class _NotPlainError(Exception):
    pass


class _Flattener:
    def __init__(self, label: str, work: int) -> None:
        self._label, self._work_left = label, work
        self._without_tensors: set[int] = set()

    def leaves(self, name: str, node: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Leaf]]:
        self._spend(1 + len(name) // 8)
        pairs = _pairs_in(node)
        if name or pairs is None:
            try:
                plain = self._plain(node, above)
            except _NotPlainError:
                pass
            else:
                is_text = isinstance(plain, str) and not NOT_UNICODE.search(plain)
                yield name or "value", plain if is_text else json.dumps(plain)
                return
        for key in self._attributes_with_tensors(node):
            yield f"{name}.{key}" if name else key, Unsupported("an attribute that holds a tensor")
        if pairs is None:
            yield name or "tensor", _tensor_in(node)
        elif id(node) in above or len(above) == _MOST_DEPTH:
            yield name, Unsupported("a container that holds itself, or is nested too deeply")
        else:
            prefix = f"{name}." if above or name else ""
            for number, (key, child) in enumerate(pairs):
                if _is_scalar(key):
                    yield from self._member(f"{prefix}{key}", child, (*above, id(node)))
                else:
                    yield f"{prefix}#{number}", Unsupported("under a key that is no text or number")

    def _member(self, name: str, node: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Leaf]]:
        if name or _pairs_in(node) is not None:
            return self.leaves(name, node, above)
        return (("", leaf) for _, leaf in self.leaves(name, node, above))  # The key is "".

    def _plain(self, node: Any, above: tuple[int, ...]) -> Any:
        """What json.dumps takes."""
        self._spend(1 + len(node) // 8 if isinstance(node, str) else 1)
        if _is_scalar(node):
            return node
        pairs = _pairs_in(node)
        if pairs is None or id(node) in above or len(above) == _MOST_DEPTH:
            raise _NotPlainError
        if self._attributes_with_tensors(node):
            raise _NotPlainError
        above = (*above, id(node))
        members = {}
        for key, child in pairs:
            if not _is_scalar(key):
                raise _NotPlainError
            members[self._plain(key, above)] = self._plain(child, above)
        is_dict = isinstance(node, dict) or _maker(node) in _DICTS
        return members if is_dict else list(members.values())

    def _attributes_with_tensors(self, node: Any) -> list[str]:
        """Those of a tensor or a container, such as a quantized weight's scale."""
        match node:
            case Inert(
                maker=pickles.REBUILD_WITH_ATTRIBUTES | pickles.REBUILD_WITH_CLASS,
                arguments=(_, _, _, state),
            ):
                pass
            case Inert(state=state) if node.maker in _DICTS:
                pass
            case _:
                return []
        attributes = state if isinstance(state, dict) else {"__dict__": state}
        self._spend(len(attributes))
        found = (key for key, value in attributes.items() if self._holds_tensor(value))
        return [key if isinstance(key, str) else "__dict__" for key in found]

    def _holds_tensor(self, root: Any) -> bool:
        seen, waiting = set(), [root]
        while waiting:
            node = waiting.pop()
            if isinstance(node, Storage):
                return True
            is_new = id(node) not in seen and id(node) not in self._without_tensors
            if is_new and isinstance(node, Inert | dict | list | tuple):
                seen.add(id(node))
                inner = [child for _, child in children(node)]
                self._spend(len(inner))
                waiting += inner
        self._without_tensors |= seen
        return False

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise FormatError(f"{self._label}: its pickle repeats its containers too many times")


def _is_scalar(node: object) -> bool:
    """Python refuses to print a number of thousands of digits."""
    return (
        node.bit_length() < 1024 if isinstance(node, int) else isinstance(node, str | float | None)
    )


def _maker(node: object) -> str:
    return str(getattr(node, "maker", ""))


def _pairs_in(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """None if it is no container."""
    match node:
        case dict():
            return node.items()
        case list() | tuple():
            return enumerate(node)
        case Inert(maker="torch.Size", arguments=(tuple(sizes),)):
            return enumerate(sizes)
        case Inert(maker="collections.OrderedDict", arguments=(list(pairs),)):  # From Python 2.
            if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                return [*pairs, *node.contents]
        case Inert(maker="collections.OrderedDict", arguments=()):
            return node.contents
        case Inert(maker="collections.defaultdict"):
            return node.contents
    return None


def _tensor_in(node: Any) -> View | Unsupported:
    if not isinstance(node, Inert):
        return Unsupported(f"a Python object ({_maker(node) or type(node).__name__})")
    maker, arguments = node.maker, node.arguments
    if maker in pickles.WRAPPERS and arguments and isinstance(arguments[0], Inert):
        maker, arguments = arguments[0].maker, arguments[0].arguments
    match maker, arguments:
        case pickles.REBUILD_WITH_CLASS, (call, kind, tuple(inner), _):
            if _maker(kind) != "torch.Tensor":
                return Unsupported(f"a tensor of the class {_maker(kind)}")
            maker, arguments = _maker(call), inner
    match maker, arguments:
        case pickles.REBUILD_OLDEST, (Storage(arguments=(_, kind, str(key), _, _)), *layout):
            return _view(key, kind, layout, [])
        case pickles.REBUILD_TYPED, (Storage(arguments=(_, kind, str(key), _, _)), *rest):
            return _view(key, kind, rest[:3], rest[5:])
        case pickles.REBUILD_UNTYPED, (Storage(arguments=(_, _, str(key), _, _)), *rest) if rest[
            5:
        ]:
            return _view(key, rest[5], rest[:3], rest[6:])
    if isinstance(node, Storage):
        return Unsupported("a storage with no tensor")
    return Unsupported(pickles.DESCRIPTIONS.get(maker, f"a Python object ({maker})"))


def _view(key: str, named: object, layout: list[Any], extras: list[Any]) -> View | Unsupported:
    described = describe_dtype(named)
    if isinstance(described, Unsupported):
        return described
    dtype, item_size = described
    match [sizes_in(layout[:1]), *map(sizes_in, layout[1:])], extras or [None]:
        case [(offset,), tuple(shape), tuple(strides)], [dict() | None as flags] if (
            len(shape) == len(strides)
            and (shape or dtype != "F4")
            and (signs := _sign_bytes(dtype, item_size, flags or {})) is not None
        ):
            return View(f"data/{key}", dtype, item_size, offset, shape, strides, signs)
    return Unsupported("a tensor with an unknown layout")


def _sign_bytes(dtype: str, item_size: int, flags: dict[Any, Any]) -> int | None:
    """Which bytes of an item have their top bit flipped. None if that would not be all."""
    wanted = {flag for flag, is_set in flags.items() if is_set}
    if not wanted:
        return 0
    if not wanted <= {"neg", "conj"} or dtype not in ("C64", "F64", "F32", "F16", "BF16"):
        return None
    last = 1 << item_size - 1
    if dtype != "C64":
        return last * ("neg" in wanted)
    return (last | last >> 4) * ("neg" in wanted) ^ last * ("conj" in wanted)
