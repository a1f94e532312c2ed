"""Drop-in replacements for safetensors.numpy's save_file and load_file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._formats.safetensors.loading import check_backend, load_all, refuse_contents
from ._formats.safetensors.writer import write_tensors
from ._io.progress import reporting
from ._numpy_arrays import NumPy, code_of
from ._types import AnyPath, Progress

__all__ = ["load_file", "save_file"]

_SWAPPED_AT_ONCE = 16 << 20


def save_file(
    tensor_dict: Mapping[str, NDArray[Any]],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
    atomic: bool | None = None,
    progress: Progress = None,
) -> None:
    """Save arrays of any strides and byte order as safetensors: atomic, durable, checksummed.

    With `max_shard_size`, `filename` is a folder, which gets shards and an index.
    `atomic` is as for `tensorferry.write`.
    """
    if not isinstance(tensor_dict, Mapping):
        raise TypeError(f"expected a dict of arrays, not {type(tensor_dict).__name__}")
    arrays = {name: _as_array(name, value) for name, value in tensor_dict.items()}
    specs = [(name, code_of(name, array.dtype), array.shape) for name, array in arrays.items()]
    values = list(arrays.values())
    with reporting(progress):
        write_tensors(
            filename,
            specs,
            lambda numbers: _batches_of(values[number] for number in numbers),
            metadata,
            max_shard_size=max_shard_size,
            atomic=atomic,
        )


def load_file(
    filename: AnyPath,
    *,
    keys: Iterable[str] | None = None,
    dtype: DTypeLike | None = None,
    mmap: bool = False,
    check: bool = True,
    backend: str = "mmap",
    progress: Progress = None,
) -> dict[str, NDArray[Any]]:
    """Load a safetensors file, a shard index or a model's folder, and check its checksums.

    The options are those of `tensorferry.torch.load_file`.
    """
    check_backend(backend)
    refuse_contents(filename)
    with reporting(progress):
        return load_all(filename, NumPy(dtype), keys=keys, mmap=mmap, check=check)


def _as_array(name: str, value: object) -> NDArray[Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name!r} must be a NumPy array, not {type(value).__name__}")
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise TypeError(f"{name!r} would lose its mask; call filled() on it first")
    return np.asarray(value)


def _batches_of(arrays: Iterable[NDArray[Any]]) -> Iterator[list[Any]]:
    for is_native, run in groupby(arrays, lambda array: array.dtype.isnative):
        if is_native:
            yield list(run)
        else:
            yield from ([piece] for array in run for piece in _swapped(array))


def _swapped(array: NDArray[Any]) -> Iterable[Any]:
    return np.nditer(
        array,
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[array.dtype.newbyteorder("=")],
        order="C",
        buffersize=_SWAPPED_AT_ONCE // array.itemsize,
    )
