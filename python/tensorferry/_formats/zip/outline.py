"""What a pickle describes, found without importing or calling anything that it names."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from ..._errors import FormatError


class Inert:
    """Stands for an object that the pickle would make. A subclass stands for its maker."""

    maker: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    contents: list[tuple[Any, Any]]  # (key or index, value)

    def __new__(cls, *arguments: Any, **_: Any) -> Inert:
        self = super().__new__(cls)
        self.arguments, self.state, self.contents = arguments, None, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.contents.extend(enumerate(values, len(self.contents)))

    def append(self, value: Any) -> None:
        self.extend([value])


class Storage(Inert):
    """A persistent id. torch's arguments are "storage", a type, a key, a device and a length."""


class _Tuple(tuple[Any, ...]):
    """Hashed by identity: by value, deep nesting overflows the stack and sharing takes forever."""

    __slots__ = ()
    __hash__ = object.__hash__


def _ending_in_tuple(opcode: bytes) -> Callable[[Any], None]:
    load = pickle._Unpickler.dispatch[opcode[0]]

    def load_and_convert(outliner: Any) -> None:
        load(outliner)
        outliner.stack[-1] = _Tuple(outliner.stack[-1])

    return load_and_convert


_HASHED_BY_CONTENTS = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET)


# The unpickler written in C allocates whatever a memo index or a length asks for.
class _Outliner(pickle._Unpickler):
    stack: list[Any]
    read: Any

    def __init__(self, data: bytes | memoryview) -> None:
        super().__init__(io.BytesIO(data), encoding="latin-1")
        self._makers: dict[str, type[Inert]] = {}
        self.storage_keys: list[str] = []

    def find_class(self, module: str, name: str) -> type[Inert]:
        maker = f"{module}.{name}"
        if maker not in self._makers:
            self._makers[maker] = type("Inert", (Inert,), {"maker": maker})
        return self._makers[maker]

    def persistent_load(self, pid: Any) -> Storage:
        match pid:
            case ("storage", _, str(key), _, _):
                self.storage_keys.append(key)
        return Storage(*pid[:5])

    def get_extension(self, code: int) -> None:
        self.stack.append(Inert)

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):
            self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        **{opcode[0]: _ending_in_tuple(opcode) for opcode in _HASHED_BY_CONTENTS},
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def outline(data: bytes | memoryview, label: str) -> Any:
    """Unpickle, with an Inert in place of everything but numbers, text and built-in containers."""
    try:
        return _Outliner(data).load()
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise FormatError(f"{label}: damaged pickle: {error!r}") from None


def storage_keys(data: bytes | memoryview) -> list[str]:
    """The key of every storage that a torch pickle asks for, or none if it can't be outlined."""
    outliner = _Outliner(data)
    try:
        outliner.load()
    except Exception:  # Another pickle_module may still make sense of it.
        return []
    return outliner.storage_keys


def storages(root: Any) -> Iterator[tuple[str, str, str]]:
    """The key and device of each torch storage in an outline, and the dotted path to its user."""
    seen = set()
    waiting = deque([(root, "")])
    while waiting:
        node, path = waiting.popleft()
        if isinstance(node, Storage):
            match node.arguments:
                case (_, _, str(key), str(device), _):
                    yield key, device, path
        elif isinstance(node, Inert | dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            for key, child in children(node):
                step = key if isinstance(key, str | int) else ""
                waiting.append((child, f"{path}.{step}".strip(".")[-200:]))


def tensor_names(data: bytes | memoryview, key: str) -> list[str]:
    """The first few names under which a torch pickle uses a storage, for an error message."""
    try:
        found = storages(outline(data, ""))
        return [path for each, _, path in found if each == key and path][:4]
    except ValueError:
        return []


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, Inert):
        # The positions of a call's arguments would mean nothing to a user.
        return [*((None, each) for each in (*node.arguments, node.state)), *node.contents]
    return enumerate(node)
