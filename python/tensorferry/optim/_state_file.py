"""An optimizer's state as a safetensors file, with the large tensors streamed.

The tensors are named "state.<index>.<key>". All else is JSON in one metadata entry.
"""

from __future__ import annotations

import enum
import inspect
import json
import math
import numbers
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from .._compat.tensors import compose, is_composite, parts_of, recipe_of, sparse_parts
from .._disk.file import FileBacking
from .._disk.nested import Route, leaves, mapped
from .._disk.sharding import Sharding, is_sharded, local_shard
from .._disk.storage import DiskStorage, Scratch
from .._disk.tensor import DiskTensor, wrap
from .._disk.view import View
from .._errors import FormatError
from .._formats.safetensors.reader import SafetensorsReader
from .._io.progress import expect
from ..torch._safetensors.dtypes import describe
from ..torch._safetensors.saving import write_file

if TYPE_CHECKING:
    from .._io.progress import Progress
    from .._native import _Path

_ENTRY = "tensorferry.optimizer"
_VERSIONS = (1, 2)
# A file is of format 1 unless it has one of these kinds of value.
_ADDED_IN_2 = frozenset(["composite", "deque", "set", "path", "device", "named"])
# Beside "state": how each tensor is sharded that is not sharded like its parameter.
_SHARDINGS = "shardings"
# A tensor subclass may assert that its parts fit.
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    ArithmeticError,
    AssertionError,
)


def params_by_index(packed: dict[str, Any], groups: list[dict[str, Any]]) -> dict[Any, Tensor]:
    """The parameter that each key of a state dict's "state" stands for."""
    saved_groups = packed["param_groups"]
    ours, theirs = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if ours != theirs:
        raise ValueError(
            f"the state is for groups of {theirs} parameters, and the optimizer has {ours}"
        )
    return {
        index: param
        for saved, group in zip(saved_groups, groups, strict=True)
        for index, param in zip(saved["params"], group["params"], strict=True)
    }


def _owner(params: Iterable[Tensor]) -> str:
    """Whose state this is. Shards often have equal shapes, so nothing else tells them apart."""
    if not any(map(is_sharded, params)):
        return "whole parameters"
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    return f"the shards of rank {rank} of {size}"


def write_state(
    path: _Path,
    packed: dict[str, Any],
    params: Mapping[Any, Tensor],
    atomic: bool | None,
    progress: Progress,
) -> None:
    shardings = {
        (index, route): sharding and sharding.describe()
        for index, param in params.items()
        for route, leaf in leaves(packed["state"].get(index))
        if isinstance(leaf, Tensor) and leaf.dim()
        if (sharding := Sharding.of(leaf)) != Sharding.of(param)
    }
    tensors: dict[str, Tensor] = {}
    root = _encode(packed | {_SHARDINGS: shardings} if shardings else packed, (), tensors)
    contents = {"version": _version_for(root), "of": _owner(params.values()), "root": root}
    metadata = {"format": "pt", _ENTRY: json.dumps(contents, separators=(",", ":"))}
    write_file(tensors, path, metadata, atomic=atomic, progress=progress)


def _version_for(encoded: Any) -> int:
    if isinstance(encoded, dict):
        return 2 if _ADDED_IN_2 & encoded.keys() else _version_for([*encoded.values()])
    return max(map(_version_for, encoded), default=1) if isinstance(encoded, list) else 1


def _name_of(value: Any) -> str | None:
    """Of an enum's member, a function or a class."""
    if isinstance(value, enum.Enum):
        return f"{_name_of(type(value))}.{value.name}"
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return f"{value.__module__}.{value.__qualname__}"
    return None


def _encode(value: Any, route: Route, tensors: dict[str, Tensor]) -> Any:
    """As JSON, which names the tensors that it adds to `tensors`."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if is_composite(value):
        fields = (_encode(each, route, tensors) for each in (parts_of(value), recipe_of(value)))
        return {"composite": [_name_of(type(value)), *fields]}
    if isinstance(value, Tensor) and value.is_sparse:
        return {"sparse": _encode([*sparse_parts(value), list(value.shape)], route, tensors)}
    if isinstance(value, Tensor):
        name = ".".join(map(str, route))
        while name in tensors:
            name += "_"
        tensors[name] = local_shard(value)
        return {"tensor": name}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, deque):
        return {"deque": [_encode(list(value), route, tensors), value.maxlen]}
    if isinstance(value, set):
        return {"set": _encode(list(value), route, tensors)}
    if route[:1] == ("param_groups",) and (known_as := _name_of(value)):
        return {"named": known_as}
    if isinstance(value, Mapping):
        pairs = [
            [_encode(key, route, tensors), _encode(item, (*route, key), tensors)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        items = [_encode(item, (*route, at), tensors) for at, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    place = "".join(f"[{step!r}]" for step in route)
    raise TypeError(f"a state file can't hold the {type(value).__name__} at state_dict{place}")


class _UnknownNameError(Exception):
    """The file is sound, but names something that the caller has not offered."""


def _allowed_class(name: str) -> type:
    """Nothing is imported. As in torch.load, the program says which classes a file may build."""
    for each in torch.serialization.get_safe_globals():
        if inspect.isclass(each) and issubclass(each, Tensor) and _name_of(each) == name:
            return each
    raise _UnknownNameError(
        f"the state has a {name}; import it, and allow it with "
        "torch.serialization.add_safe_globals()"
    )


def _own_option(name: str, groups: list[dict[str, Any]], route: Route) -> Any:
    """What the optimizer has in that place, or another member of its enum."""
    at, key = route[1:3]
    for _, own in leaves(dict(enumerate(groups)).get(at, {}).get(key)):  # type: ignore[call-overload]
        for each in [own, *type(own)] if isinstance(own, enum.Enum) else [own]:
            if _name_of(each) == name:
                return each
    raise _UnknownNameError(f"{key!r} of group {at} was {name}; give the optimizer the same")


class StateReader:
    """An open state file that has been checked whole, so that a bad one costs the caller nothing.

    In `state_dict`, each tensor of a parameter's state is a DiskTensor unless it has no dimensions.
    """

    def __init__(self, path: _Path, groups: list[dict[str, Any]], scratch: Scratch) -> None:
        params = [param for group in groups for param in group["params"]]
        self._groups = groups
        self._file = SafetensorsReader(path)
        self._small: dict[str, Tensor] = {}
        try:
            self._backing = FileBacking(self._file.file, scratch)
            self.state_dict = self._parse(_owner(params))
            if any(map(is_sharded, params)):
                self._shard(params_by_index(self.state_dict, groups))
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
            if version in _VERSIONS:
                saved_owner = contents["of"]
                state_dict: dict[str, Any] = self._decode(contents["root"], ())
                _check_layout(state_dict)
        except _UnknownNameError as error:
            raise ValueError(f"{path}: {error}") from None
        except _DAMAGE as error:
            raise FormatError(f"{path}: the optimizer's state is damaged: {error!r}") from error
        if version not in _VERSIONS:
            raise FormatError(
                f"{path}: the state has format {version!r}, and this release reads 1 and 2"
            )
        if saved_owner != owner:
            raise ValueError(f"{path}: the state is for {saved_owner}, not for {owner}")
        return state_dict

    def _decode(self, value: Any, route: Route) -> Any:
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
            case {"composite": [str(name), parts, recipe]}:
                kind = _allowed_class(name)
                return compose(kind, self._decode(parts, route), self._decode(recipe, ()))
            case {"deque": [list(items), most]}:
                return deque(self._decode(items, route), most)
            case {"set": list(items)}:
                return set(self._decode(items, route))
            case {"path": str(text)}:
                return Path(text)
            case {"device": str(text)}:
                return torch.device(text)
            case {"named": str(name)}:
                return _own_option(name, self._groups, route)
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

    def _find_tensor(self, name: str, route: Route) -> Tensor:
        entry = self._file.entries[name]
        if entry.shape and len(route) > 2 and route[0] == "state":
            dtype, shape = describe(entry, self._file.path)
            storage = DiskStorage(self._backing, entry.offset, entry.size)
            return wrap(View.over(storage, dtype, shape, torch.device("cpu")))
        if name not in self._small:
            self._small[name] = self._allocate(name)
        return self._small[name]

    def _load(self, tensors: dict[str, Tensor]) -> None:
        self._file.read([self._file.entries[name] for name in tensors], tensors.values())

    def _shard(self, params: Mapping[Any, Any]) -> None:
        """Make DTensors of this rank's shards."""
        described = self.state_dict.pop(_SHARDINGS, {})

        def around(route: Route, leaf: Any) -> Any:
            param, place = params.get(route[0]), (route[0], route[1:])
            if not (isinstance(leaf, DiskTensor) and (sharding := Sharding.of(param))):
                return leaf
            try:
                if place not in described:
                    return sharding.around(leaf)
                if described[place] is None:
                    return leaf
                return Sharding.described(described[place], sharding.mesh).around(leaf)
            except (TypeError, ValueError) as error:
                reason = f"the sharding of parameter {route[0]} is damaged: {error}"
                raise FormatError(f"{self._file.path}: {reason}") from error

        self.state_dict["state"] = mapped(self.state_dict["state"], around)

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
