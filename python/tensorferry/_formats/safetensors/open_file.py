"""A safetensors file whose tensors are read when they are asked for."""

from __future__ import annotations

from math import prod
from typing import Any, Generic, Self

from ..._io.memory import allocate_large
from ..._io.strides import dense_strides
from ..._types import AnyPath
from .framework import Array, Framework
from .header import Entry
from .reader import SafetensorsReader
from .slicing import read_box, select


def check_backend(backend: str) -> None:
    """The stock library's choice of how to read. The engine reads for both."""
    if backend not in ("mmap", "pread"):
        raise ValueError(f"backend must be 'mmap' or 'pread', not {backend!r}")


class Slice(Generic[Array]):
    """A tensor on disk. Indexing it reads that part."""

    def __init__(
        self, reader: SafetensorsReader, entry: Entry, framework: Framework[Array]
    ) -> None:
        self._reader, self._entry, self._framework = reader, entry, framework

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        """The dtype as the file spells it, such as "F32"."""
        return self._entry.dtype

    def __getitem__(self, index: Any) -> Array:
        reader, entry, framework = self._reader, self._entry, self._framework
        item_size, shape = framework.measure(entry, reader.path)
        strides = [stride * item_size for stride in dense_strides(shape)]
        box, remainder = select(index, shape, strides)
        lengths = [len(chosen) for chosen in box]
        part: Any
        if lengths == list(shape):
            [part] = framework.load(reader, [entry])
        else:
            size = item_size * prod(lengths)
            first = sum(c[0] * stride for c, stride in zip(box, strides, strict=True) if c)
            [large] = allocate_large([(entry.offset + first, size, item_size)])
            memory = large or memoryview(bytearray(size))
            if size:
                read_box(
                    reader.file, entry.offset, strides, item_size, box, memory, framework.gather
                )
            part = framework.wrap(memory, entry, lengths)
        picked: Array = part[remainder]
        return picked


class OpenSafetensors(Generic[Array]):
    def __init__(self, path: AnyPath, framework: Framework[Array]) -> None:
        self._framework = framework
        self._open_reader: SafetensorsReader | None = SafetensorsReader(path)
        self._path = self._open_reader.path

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._reader().entries)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        entries = self._reader().entries
        return sorted(entries, key=lambda name: (entries[name].offset, entries[name].size))

    def metadata(self) -> dict[str, str] | None:
        metadata = self._reader().metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Array:
        """Read one tensor and check it."""
        return self._framework.load(self._reader(), [self._entry(name)])[0]

    def get_tensors(self) -> dict[str, Array]:
        """Read every tensor, as one batch, and check it."""
        reader = self._reader()
        arrays = self._framework.load(reader, list(reader.entries.values()))
        return dict(zip(reader.entries, arrays, strict=True))

    def get_slice(self, name: str) -> Slice[Array]:
        """The tensor, still on disk. Only an index that takes all of it can be checked."""
        return Slice(self._reader(), self._entry(name), self._framework)

    def _reader(self) -> SafetensorsReader:
        reader = self._open_reader
        if reader is None:
            raise ValueError(f"I/O operation on closed file {self._path!r}")
        return reader

    def _entry(self, name: str) -> Entry:
        try:
            return self._reader().entries[name]
        except KeyError:
            raise KeyError(f"{self._path} has no tensor {name!r}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Slices outlive the block, as the stock library's do. The file closes with the last.
        self._open_reader = None
