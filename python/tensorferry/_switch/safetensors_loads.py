"""The route of safetensors' safe_open, and so of its load_file and load_model.

The original opens the file too. It maps and slices, and raises the errors about arguments.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from .._errors import ChecksumError, FormatError, readvised
from .._formats.safetensors.checker import Checker
from .._formats.safetensors.framework import Framework
from .._formats.safetensors.loading import STOCK_ERRORS, load_files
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
            return _OpenFile(stock, reader, None if is_mapped else _library(framework, device))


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


def _checked(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with STOCK_ERRORS:
            return action(*arguments)
    except ChecksumError as error:
        raise readvised(error) from None


class _OpenFile(Handle):
    """With a `library`, the original would copy whole tensors, so we read those ourselves."""

    def __init__(self, stock: Any, reader: KeptReader, library: Framework[Any] | None) -> None:
        self._stock, self._library = stock, library
        self._checker: Checker | None = Checker(reader)
        places = {name: (reader, entry) for name, entry in reader.entries.items()}
        self._ahead = ReadAhead(places, library) if library else None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def metadata(self) -> Any:
        """Without our checksums, which are not the caller's to copy."""
        found, checker = self._stock.metadata(), self._checker
        ours = checker.reader.metadata if checker else found
        return None if ours is None else dict(ours)

    def get_tensor(self, name: str) -> Any:
        checker = self._checker
        if checker and isinstance(name, str) and name in checker.reader.entries:
            if self._ahead:
                with suppress(TypeError):  # The original may know the dtype.
                    return _checked(self._ahead.get, name)
            _checked(checker.check, [name])
        return self._stock.get_tensor(name)

    def get_tensors(self) -> Any:
        if checker := self._checker:
            entries = checker.reader.entries
            if library := self._library:
                files: Any = [(checker.reader, [entries[n] for n in self._stock.offset_keys()])]
                with suppress(TypeError):  # Likewise.
                    return _checked(lambda: load_files(files, library, mmap=False))
            _checked(checker.check, entries)
        return self._stock.get_tensors()

    def get_slice(self, name: str) -> Any:
        stock, checker = self._stock.get_slice(name), self._checker
        return _Slice(stock, checker, name) if checker else stock

    def __enter__(self) -> Self:
        self._stock.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        # Our file closes with the last slice.
        ahead, self._ahead, self._checker = self._ahead, None, None
        if ahead:
            ahead.close()
        self._stock.__exit__(*exception)


class _Slice:
    """Only an index that takes the whole tensor can be checked."""

    def __init__(self, stock: Any, checker: Checker, name: str) -> None:
        self._stock, self._checker, self._name = stock, checker, name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __getitem__(self, index: Any) -> Any:
        part = self._stock[index]
        if part.nbytes >= self._checker.reader.entries[self._name].size:
            _checked(self._checker.check, [self._name])
        return part
