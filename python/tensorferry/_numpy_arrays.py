"""NumPy's side of safetensors: its dtypes, and arrays to load into."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._formats.kinds import shown
from ._formats.safetensors.dtypes import NAMES
from ._formats.safetensors.header import Entry
from ._formats.safetensors.loading import load_split
from ._formats.safetensors.reader import SafetensorsReader
from ._io.memory import allocate_large

_CODES = {name: code for code, name in NAMES.items()}
_FLOATS = {code for code in NAMES if code.startswith(("F", "BF"))}


def code_of(name: str, dtype: np.dtype[Any]) -> str:
    code = _look_up_code(dtype)
    if code is None:
        raise TypeError(f"array {name!r} is {dtype}, for which safetensors has no dtype")
    return code


@functools.lru_cache  # A dtype takes microseconds to spell its name.
def _look_up_code(dtype: np.dtype[Any]) -> str | None:
    return _CODES.get(dtype.name)


@functools.cache
def _look_up_dtype(code: str) -> np.dtype[Any]:
    kind: Any = NAMES[code]
    if code.startswith(("BF", "F8")):
        kind = getattr(importlib.import_module("ml_dtypes"), kind)
    dtype: np.dtype[Any] = np.dtype(kind)
    return dtype


def _dtype_of(entry: Entry, path: str) -> np.dtype[Any]:
    try:
        return _look_up_dtype(entry.dtype)
    except (ImportError, AttributeError):
        remedy = "; install a recent ml_dtypes, or load it with tensorferry.torch"
    except KeyError:
        remedy = ""
    raise TypeError(
        f"{path}: tensor {shown(entry.name)} is {entry.dtype}, which NumPy lacks{remedy}"
    )


class NumPy:
    """The Framework that loads NumPy arrays. Floats are cast to `dtype`, if given."""

    is_on_host = True

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self._dtype = None if dtype is None else np.dtype(dtype)
        if self._dtype is not None and _look_up_code(self._dtype) not in _FLOATS:
            raise TypeError(f"dtype must be a floating-point type, not {self._dtype}")

    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        return _dtype_of(entry, path).itemsize, entry.shape

    def casts(self, entry: Entry) -> bool:
        wanted = self._dtype
        return (
            wanted is not None and entry.dtype in _FLOATS and entry.dtype != _look_up_code(wanted)
        )

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[NDArray[Any]]:
        def read(chosen: Sequence[Entry]) -> list[NDArray[Any]]:
            return reader.read_new(chosen, lambda group: self.allocate(group, reader.path))

        if self._dtype is None:
            return read(entries)
        return load_split(entries, self.casts, functools.partial(self._read_cast, reader), read)

    def _read_cast(self, reader: SafetensorsReader, entries: list[Entry]) -> list[NDArray[Any]]:
        stored = [_dtype_of(entry, reader.path) for entry in entries]
        arrays = [np.empty(entry.shape, self._dtype) for entry in entries]

        def take(index: int, start: int, piece: memoryview) -> None:
            items = np.frombuffer(piece, stored[index])
            first = start // items.itemsize
            arrays[index].reshape(-1)[first : first + len(items)] = items

        reader.read_pieces(entries, take)
        return arrays

    def allocate(self, entries: Sequence[Entry], path: str) -> list[NDArray[Any]]:
        typed = [(entry, _dtype_of(entry, path)) for entry in entries]
        large = iter(allocate_large([(e.offset, e.size, dtype.itemsize) for e, dtype in typed]))
        return [np.ndarray(entry.shape, dtype, next(large)) for entry, dtype in typed]

    def place(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> NDArray[Any]:
        return np.ndarray(shape, _look_up_dtype(entry.dtype), memory)

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        raw = f"u{len(into) // prod(shape)}"
        np.copyto(np.ndarray(shape, raw, into), np.ndarray(shape, raw, source, 0, strides))
