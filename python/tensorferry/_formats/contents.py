"""What a checkpoint of any format holds, and where the bytes are. No tensor is read for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from .._native import File

# Python's strings may hold lone surrogates, and UTF-8 may not.
NOT_UNICODE = re.compile("[\ud800-\udfff]")
_MOST_BYTES = 1 << 62


class Block(NamedTuple):
    """A range of a file that one checksum covers."""

    file: File
    offset: int
    size: int
    crc: int | None
    label: str  # Begins a message.


class Chunk(NamedTuple):
    """A box of a tensor's items, as it lies in a block."""

    block: Block
    start: int  # In bytes, within the block.
    item_size: int
    shape: Sequence[int]
    strides: Sequence[int]  # These count items.
    corner: Sequence[int]  # Of the box, within the tensor.
    sign_bytes: int = 0  # As in ferry_layout: torch saves a lazy negation as a flag.


class StoredTensor(NamedTuple):
    dtype: str  # This and the shape are as safetensors has them.
    shape: Sequence[int]
    item_size: int
    item_shape: Sequence[int]  # The chunks fill it exactly. Floats below 8 bits count in bytes.
    chunks: Sequence[Chunk]

    @property
    def size(self) -> int:
        return prod(self.item_shape) * self.item_size

    @property
    def has_checksum(self) -> bool:
        return all(chunk.block.crc is not None for chunk in self.chunks)


@dataclass
class Contents:
    format: str
    paths: list[str] = field(default_factory=list)  # Of the files that hold data.
    index_paths: list[str] = field(default_factory=list)  # Of those that only list the others.
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    metadata: dict[str, str] | None = None  # In torch's formats, the plain values as text.
    unsupported: dict[str, str] = field(default_factory=dict)  # Completes "NAME is ...".
    absent: list[str] = field(default_factory=list)  # Listed by an index, and in no shard.
    lacks_bytes: bool = False  # Whether the index's total shows that those are no tied weights.

    def add_tensor(self, name: str, tensor: StoredTensor) -> None:
        if name == "__metadata__" or NOT_UNICODE.search(name):
            self.unsupported[name] = "under a name that safetensors does not allow"
        elif prod(filter(None, tensor.item_shape)) * tensor.item_size > _MOST_BYTES:
            self.unsupported[name] = "a tensor whose shape is past the limit of 2^62 bytes"
        elif self.tensors.setdefault(name, tensor) is not tensor:
            self.unsupported[name] = "the name of a second tensor"

    def add_metadata(self, name: str, text: str) -> None:
        if self.metadata is None:
            self.metadata = {}
        if NOT_UNICODE.search(name):
            self.unsupported[name] = "under a name that safetensors does not allow"
        elif self.metadata.setdefault(name, text) != text:
            self.unsupported[name] = "the name of a second, different value"
