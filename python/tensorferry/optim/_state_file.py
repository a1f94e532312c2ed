"""An optimizer's state as a safetensors file, with the large tensors streamed.

The tensors are named "state.<index>.<key>". All else is JSON in one metadata entry.
"""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from .._compat.tensors import sparse_parts
from .._errors import FormatError
from .._formats.safetensors.reader import SafetensorsReader
from .._formats.safetensors.writer import SafetensorsWriter
from .._io.progress import expect
from .._io.whole_file import wait_or_cancel
from ..torch._safetensors.dtypes import describe, spec_of
from ._swapping import is_sharded, local_shard

if TYPE_CHECKING:
    from .._native import _Memory, _Path

_ENTRY = "tensorferry.optimizer"
_VERSION = 1

# The keys and indices that lead from the top of a state dict to a value.
_Route = tuple[Hashable, ...]


class OnDisk(NamedTuple):
    """Stands for a tensor in a parameter's state that is written or read in pieces."""

    dtype: torch.dtype
    shape: tuple[int, ...]


def _address(route: _Route) -> tuple[Hashable, Hashable]:
    """How callers name a streamed tensor: its index, and its key or a tuple of nested keys."""
    return route[1], route[2] if len(route) == 3 else route[2:]


def _owner(params: Iterable[Tensor]) -> str:
    """Whose state this is. Shards often have equal shapes, so nothing else tells them apart."""
    if not any(map(is_sharded, params)):
        return "whole parameters"
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    return f"the shards of rank {rank} of {size}"


class StateWriter:
    """A context manager. The file takes the path's place if the block ends with all written."""

    def __init__(
        self,
        path: _Path,
        state_dict: dict[str, Any],
        params: Iterable[Tensor] = (),
        *,
        atomic: bool | None = None,
    ) -> None:
        self._tensors: dict[str, Tensor | OnDisk] = {}
        self._names: dict[tuple[Hashable, Hashable], str] = {}
        contents = {"version": _VERSION, "of": _owner(params), "root": self._encode(state_dict, ())}
        self._file = SafetensorsWriter(
            path,
            [spec_of(name, each.dtype, tuple(each.shape)) for name, each in self._tensors.items()],
            {"format": "pt", _ENTRY: json.dumps(contents, separators=(",", ":"))},
            atomic=atomic,
        )

    def _encode(self, value: Any, route: _Route) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        if isinstance(value, Tensor) and value.is_sparse:
            parts = [*sparse_parts(value), list(value.shape)]
            return {"sparse": self._encode(parts, route)}
        if isinstance(value, Tensor | OnDisk):
            return self._add_tensor(value, route)
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, dict):
            pairs = [
                [self._encode(k, route), self._encode(v, (*route, k))] for k, v in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            items = [self._encode(item, (*route, at)) for at, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        place = "".join(f"[{step!r}]" for step in route)
        raise TypeError(f"a state file can't hold the {type(value).__name__} at state_dict{place}")

    def _add_tensor(self, tensor: Tensor | OnDisk, route: _Route) -> dict[str, str]:
        name = ".".join(map(str, route))
        while name in self._tensors:
            name += "_"
        if isinstance(tensor, OnDisk):
            self._names[_address(route)] = name
            self._tensors[name] = tensor
        else:
            self._tensors[name] = local_shard(tensor).detach().cpu()
        return {"tensor": name}

    def fill(self, produce: Callable[[], object]) -> None:
        """Call `produce`, maybe twice. It gives `write` each OnDisk, its pieces in a row."""

        def produce_all() -> None:
            produce()
            self._file.write(
                [each for each in self._tensors.items() if isinstance(each[1], Tensor)]
            )

        self._file.fill(produce_all)

    def write(self, pieces: Iterable[tuple[Hashable, Hashable, _Memory]]) -> None:
        """Write each (index, key, memory) as the next bytes of that tensor, in one request."""
        self._file.write([(self._names[index, key], memory) for index, key, memory in pieces])

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._file.__exit__(kind, error, traceback)


class StateReader:
    """An open state file that has been checked whole, so that a bad one costs the caller nothing.

    In `state_dict`, each tensor of a parameter's state is OnDisk unless it has no dimensions.
    """

    def __init__(self, path: _Path, params: Iterable[Tensor] = ()) -> None:
        self._file = SafetensorsReader(path)
        self._offsets: dict[tuple[Hashable, Hashable], int] = {}
        self._small: dict[str, Tensor] = {}
        try:
            self.state_dict = self._parse(_owner(params))
            expect(lambda: 2 * self._file.file.size)
            self._file.check()
            self._load(self._small)
        except BaseException:
            self._file.close()
            raise

    def _parse(self, owner: str) -> dict[str, Any]:
        path = self._file.path
        text = (self._file.metadata or {}).get(_ENTRY)
        if text is None:
            raise FormatError(f"{path}: this safetensors file was not written by save_state()")
        try:
            contents = json.loads(text)
            version = contents["version"]
            if version == _VERSION:
                saved_owner = contents["of"]
                state_dict: dict[str, Any] = self._decode(contents["root"], ())
                _check_layout(state_dict)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise FormatError(f"{path}: the optimizer's state is damaged: {error!r}") from error
        if version != _VERSION:
            raise FormatError(
                f"{path}: the state has format {version!r}, and this release reads {_VERSION}"
            )
        if saved_owner != owner:
            raise ValueError(f"{path}: the state is for {saved_owner}, not for {owner}")
        return state_dict

    def _decode(self, value: Any, route: _Route) -> Any:
        match value:
            case list():
                return [self._decode(item, (*route, at)) for at, item in enumerate(value)]
            case {"tuple": list(items)}:
                return tuple(self._decode(items, route))
            case {"dict": list(pairs)}:
                keyed = [(self._decode(key, route), item) for key, item in pairs]
                return {key: self._decode(item, (*route, key)) for key, item in keyed}
            case {"tensor": str(name)}:
                return self._find_tensor(name, route)
            case {"sparse": [{"tensor": str(indices)}, {"tensor": str(values)}, list(shape)]}:
                parts = [self._allocate(name) for name in (indices, values)]
                self._load({indices: parts[0], values: parts[1]})
                return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=True)
            case {"float": str(text)}:
                return float(text)
            case {"dtype": str(name)} if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case dict():
                raise ValueError(f"unknown kind of value {list(value)[:1]}")
        return value

    def _allocate(self, name: str) -> Tensor:
        dtype, shape = describe(self._file.entries[name], self._file.path)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _find_tensor(self, name: str, route: _Route) -> Tensor | OnDisk:
        entry = self._file.entries[name]
        if entry.shape and len(route) > 2 and route[0] == "state":
            dtype, shape = describe(entry, self._file.path)
            self._offsets[_address(route)] = entry.offset
            return OnDisk(dtype, tuple(shape))
        if name not in self._small:
            self._small[name] = self._allocate(name)
        return self._small[name]

    def _load(self, tensors: dict[str, Tensor]) -> None:
        self._file.read([self._file.entries[name] for name in tensors], tensors.values())

    def read(self, pieces: Iterable[tuple[Hashable, Hashable, _Memory, int]]) -> None:
        """Fill each (index, key, memory, offset) from that byte of that tensor, in one request."""
        pairs = [(into, self._offsets[index, key] + skip) for index, key, into, skip in pieces]
        wait_or_cancel(self._file.file.read_many(pairs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _check_layout(state_dict: dict[str, Any]) -> None:
    if not all(isinstance(state, dict) for state in state_dict["state"].values()):
        raise TypeError("a parameter's state is not a dict")
    for group in state_dict["param_groups"]:
        if not all(isinstance(index, int) for index in group["params"]):
            raise TypeError("a group's parameters are not indices")
