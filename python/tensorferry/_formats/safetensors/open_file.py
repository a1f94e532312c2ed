"""A safetensors file or model whose tensors are read when they are asked for."""

from __future__ import annotations

import os
from math import prod
from typing import Any, Generic, Self

from ..._io.memory import allocate
from ..._io.strides import dense_strides
from ..._io.whole_file import wait_or_cancel
from ..._types import AnyPath
from .framework import Array, Framework
from .header import Entry
from .loading import STOCK_ERRORS, load_files, missing_tensor, open_files, stock_error
from .read_ahead import ReadAhead, in_data_order
from .reader import SafetensorsReader
from .slicing import read_box, select, some_rows


class _Contents(Generic[Array]):
    """What a handle shares with its slices, which outlive it as the stock library's do."""

    def __init__(self, path: AnyPath, framework: Framework[Array], check: bool) -> None:
        self.framework = framework
        self.files = open_files(path, check=check)
        self.places = {e.name: (reader, e) for reader, entries in self.files for e in entries}
        self.ahead = ReadAhead(self.places, framework)


class Slice(Generic[Array]):
    """A tensor on disk. Indexing it reads that part."""

    __slots__ = ("_contents", "_entry", "_reader")

    def __init__(self, contents: _Contents[Array], reader: SafetensorsReader, entry: Entry) -> None:
        self._contents, self._reader, self._entry = contents, reader, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        """The dtype as the file spells it, such as "F32"."""
        return self._entry.dtype

    def __getitem__(self, index: Any) -> Array:
        entry, framework = self._entry, self._contents.framework
        with STOCK_ERRORS:
            if index is Ellipsis:
                return self._contents.ahead.get(entry.name)
            item_size, shape = framework.measure(entry, self._reader.path)
            rows = some_rows(index, shape) if entry.size else None
            if rows is None:
                return self._read_box(index, item_size, shape)
            first, count, lengths = rows
            row_size = entry.size // shape[0]
            offset, size = entry.offset + first * row_size, count * row_size
            memory = allocate(offset, size, item_size)
            wait_or_cancel(self._reader.file_with(((offset, size),)).read(memory, offset))
            return framework.wrap(memory, entry, lengths)

    def _read_box(self, index: Any, item_size: int, shape: Any) -> Array:
        entry, framework = self._entry, self._contents.framework
        strides = [stride * item_size for stride in dense_strides(shape)]
        try:
            box, remainder = select(index, shape, strides)
        except IndexError as error:
            raise stock_error(error) from None
        lengths = [len(chosen) for chosen in box]
        part: Any
        if lengths == list(shape):
            part = self._contents.ahead.get(entry.name)
        else:
            size = item_size * prod(lengths)
            first = sum(c[0] * stride for c, stride in zip(box, strides, strict=True) if c)
            memory = allocate(entry.offset + first, size, item_size)
            if size:
                file = self._reader.file_with([(entry.offset, entry.size)])
                read_box(file, entry.offset, strides, item_size, box, memory, framework.gather)
            part = framework.wrap(memory, entry, lengths)
        picked: Array = part[remainder]
        return picked


class OpenSafetensors(Generic[Array]):
    def __init__(self, path: AnyPath, framework: Framework[Array], *, check: bool = True) -> None:
        with STOCK_ERRORS:
            self._open: _Contents[Array] | None = _Contents(path, framework, check)
        self._path = os.fsdecode(path)

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._contents().places)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return in_data_order(self._contents().places)

    def metadata(self) -> dict[str, str] | None:
        """Where shards disagree, the first one's value."""
        found = [each.metadata for each, _ in self._contents().files if each.metadata is not None]
        return {k: v for each in reversed(found) for k, v in each.items()} if found else None

    def get_tensor(self, name: str) -> Array:
        """Read one tensor and check it. While names come in order, the next are read ahead."""
        contents = self._contents()
        if name not in contents.places:
            raise missing_tensor(self._path, name)
        with STOCK_ERRORS:
            return contents.ahead.get(name)

    def get_tensors(self) -> dict[str, Array]:
        """Read every tensor, and check it."""
        contents = self._contents()
        with STOCK_ERRORS:
            return load_files(contents.files, contents.framework, mmap=False)

    def get_slice(self, name: str) -> Slice[Array]:
        """The tensor, still on disk. Only an index that takes all of it can be checked."""
        contents = self._contents()
        if name not in contents.places:
            raise missing_tensor(self._path, name)
        return Slice(contents, *contents.places[name])

    def _contents(self) -> _Contents[Array]:
        contents = self._open
        if contents is None:
            raise stock_error(ValueError(f"I/O operation on closed file {self._path!r}"))
        return contents

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # The files close with the last slice.
        contents, self._open = self._open, None
        if contents is not None:
            contents.ahead.close()
