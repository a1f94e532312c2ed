"""The route of safetensors' safe_open, and so of its load_file and load_model.

The original opens the file too. It takes slices, and raises the errors about arguments.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from .._errors import ChecksumError, FormatError, readvised
from .._formats.safetensors.framework import Framework
from .._formats.safetensors.loading import STOCK_ERRORS, load_files
from .._formats.safetensors.mapped_tensors import MappedTensors
from .._formats.safetensors.read_ahead import ReadAhead
from .._formats.safetensors.reader import KeptReader
from .routes import Declined, Handle, existing_file

_TORCH = ("pt", "torch", "pytorch")
_NUMPY = ("np", "numpy")


def safe_open(
    original: Any, /, filename: Any, framework: Any, device: Any = "cpu", *, backend: Any = "mmap"
) -> Any:
    if framework not in _TORCH + _NUMPY:
        raise Declined(f"the framework is {framework!r}")
    path = existing_file(filename)
    options = {} if backend == "mmap" else {"backend": backend}  # Older releases have none.
    is_mapped = framework in _TORCH and device in ("cpu", None) and not options
    while True:
        before = os.stat(path)
        stock = original(filename, framework, device, **options)
        reader = _open(path, is_mapped)
        if os.path.samestat(before, os.stat(path)):  # If not, each may have another file.
            return _OpenFile(stock, _Tensors(reader, _library(framework, device), is_mapped))


def _open(path: str, cached: bool) -> KeptReader:
    with STOCK_ERRORS:
        try:
            return KeptReader(path, True, cached)
        except FormatError:
            try:
                KeptReader(path, False).close()
            except FormatError as error:  # It is not about checksums: a newer dtype, say.
                raise Declined(error) from None
            raise


def _library(framework: str, device: Any) -> Framework[Any]:
    if framework in _NUMPY:
        from .._numpy_arrays import NumPy

        return NumPy()
    from ..torch._safetensors.loading import Torch

    return Torch(device)


def _checked(action: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        with STOCK_ERRORS:
            return action(*arguments, **options)
    except ChecksumError as error:
        raise readvised(error) from None


class _Tensors:
    """What a handle shares with its slices. Where it gives None, the original has to do it."""

    def __init__(self, reader: KeptReader, library: Framework[Any], is_mapped: bool) -> None:
        self.reader, self._library = reader, library
        self._mapped = MappedTensors(reader, library) if is_mapped else None
        places = {name: (reader, entry) for name, entry in reader.entries.items()}
        self.ahead = ReadAhead(places, library)

    def check(self, name: str) -> None:
        if self._mapped:
            _checked(self._mapped.check, name)
        elif self.reader.checksums:
            _checked(self.reader.check, [self.reader.entries[name]])

    def get(self, name: str) -> Any:
        with suppress(TypeError):  # The original may know the dtype.
            return _checked((self._mapped or self.ahead).get, name)
        self.check(name)
        return None

    def get_all(self, names: list[str]) -> Any:
        if not self._mapped:
            files: Any = [(self.reader, [self.reader.entries[name] for name in names])]
            with suppress(TypeError):  # Likewise.
                return _checked(load_files, files, self._library, mmap=False)
        return {name: self.get(name) for name in names}


class _OpenFile(Handle):
    def __init__(self, stock: Any, tensors: _Tensors) -> None:
        self._stock = stock
        self._tensors: _Tensors | None = tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def metadata(self) -> Any:
        """Without our checksums, which are not the caller's to copy."""
        found = self._tensors.reader.metadata if self._tensors else self._stock.metadata()
        return None if found is None else dict(found)

    def get_tensor(self, name: str) -> Any:
        tensors, found = self._tensors, None
        if tensors and isinstance(name, str) and name in tensors.reader.entries:
            found = tensors.get(name)
        return self._stock.get_tensor(name) if found is None else found

    def get_tensors(self) -> Any:
        if not self._tensors:
            return self._stock.get_tensors()
        found = self._tensors.get_all(self._stock.offset_keys())
        return {k: self._stock.get_tensor(k) if v is None else v for k, v in found.items()}

    def get_slice(self, name: str) -> Any:
        stock, tensors = self._stock.get_slice(name), self._tensors
        return _Slice(stock, tensors, name) if tensors else stock

    def __enter__(self) -> Self:
        self._stock.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        # Our file closes with the last slice.
        tensors, self._tensors = self._tensors, None
        if tensors:
            tensors.ahead.close()
        self._stock.__exit__(*exception)


class _Slice:
    """Only an index that takes the whole tensor can be checked."""

    def __init__(self, stock: Any, tensors: _Tensors, name: str) -> None:
        self._stock, self._tensors, self._name = stock, tensors, name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __getitem__(self, index: Any) -> Any:
        if index is Ellipsis and (whole := self._tensors.get(self._name)) is not None:
            return whole
        part = self._stock[index]
        if part.nbytes >= self._tensors.reader.entries[self._name].size:
            self._tensors.check(self._name)
        return part
