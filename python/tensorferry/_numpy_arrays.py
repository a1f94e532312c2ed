"""NumPy's side of safetensors: its dtypes, and arrays to load into."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._formats.kinds import shown
from ._formats.safetensors.dtypes import NAMES
from ._formats.safetensors.header import Entry
from ._formats.safetensors.reader import SafetensorsReader
from ._io.memory import allocate_large

_CODES = {name: code for code, name in NAMES.items()}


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
    """The Framework that loads NumPy arrays."""

    def measure(self, entry: Entry, path: str) -> tuple[int, Sequence[int]]:
        return _dtype_of(entry, path).itemsize, entry.shape

    def load(self, reader: SafetensorsReader, entries: Sequence[Entry]) -> list[NDArray[Any]]:
        typed = [(entry, _dtype_of(entry, reader.path)) for entry in entries]
        large = iter(allocate_large([(e.offset, e.size, dtype.itemsize) for e, dtype in typed]))
        arrays = [np.ndarray(entry.shape, dtype, next(large)) for entry, dtype in typed]
        reader.read(entries, arrays)
        return arrays

    def wrap(self, memory: memoryview, entry: Entry, shape: Sequence[int]) -> NDArray[Any]:
        return np.ndarray(shape, _look_up_dtype(entry.dtype), memory)

    def gather(
        self, into: memoryview, source: memoryview, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        raw = f"u{len(into) // prod(shape)}"
        np.copyto(np.ndarray(shape, raw, into), np.ndarray(shape, raw, source, 0, strides))
