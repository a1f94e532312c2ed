"""The contents of a safetensors file, or of a model's shards."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from ..._native import File
from ..contents import Block, Chunk, Contents, StoredTensor
from ..kinds import shown
from .header import read_header


def add_safetensors(contents: Contents, path: str, files: ExitStack) -> None:
    file = files.enter_context(File(path))
    header = read_header(file, path)
    checksums: Sequence[int | None] = header.checksums or [None] * len(header.entries)
    for entry, crc in zip(header.entries, checksums, strict=True):
        block = Block(file, entry.offset, entry.size, crc, f"{path}: tensor {shown(entry.name)}")
        chunk = Chunk(block, 0, 1, (entry.size,), (1,), (0,))
        contents.add_tensor(
            entry.name, StoredTensor(entry.dtype, entry.shape, 1, chunk.shape, [chunk])
        )
    contents.metadata = header.metadata
    contents.paths.append(path)
