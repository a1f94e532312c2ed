"""Sharded models: an index that says which file holds each tensor."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress

from ..._errors import FormatError
from ..._io.batch import read_bytes
from ..._io.progress import expect
from ..._native import File, check_index_head, find_in_folder, parse_index
from ..._types import AnyPath
from ..kinds import HEAD_BYTES, Kind, identify_path, shown
from .header import Entry
from .reader import SafetensorsReader

INDEX_SUFFIX = ".index.json"

Opener = Callable[[AnyPath], AbstractContextManager[SafetensorsReader]]


class ShardIndex(dict[str, str]):
    """The path of the shard that holds each tensor. Every one of them exists."""

    def __init__(self, shard_of: dict[str, str], total_size: int, status: os.stat_result) -> None:
        super().__init__(shard_of)
        self.total_size = total_size  # Of all tensors, or 0 if the index does not say.
        self._status = status

    def refuse_if_replaced(self, path: str) -> None:
        """A save changes the index before any shard. Call this once they have all been opened."""
        with suppress(FileNotFoundError):
            now, before = os.stat(path), self._status  # Inode numbers need not last on FUSE.
            if (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
                return
        raise OSError(errno.ESTALE, "the model was replaced while it was being opened", path)


class MissingShardError(FileNotFoundError, FormatError):
    """Either the index is wrong or the file is gone, and a caller may be catching either."""


def is_index(path: str) -> bool:
    return path.lower().endswith(".json")


def find_model(path: AnyPath) -> str:
    """The file or the index that a path means."""
    name = os.fsdecode(path)
    return find_in_folder(name) if os.path.isdir(name) else name


def open_each(
    path: AnyPath, opener: Opener = SafetensorsReader
) -> Generator[tuple[SafetensorsReader, list[Entry]], None, None]:
    """Open each file of a model in turn, with the entries to take from it.

    `path` is a safetensors file, an index, or a folder that holds one model.
    """
    name = os.fsdecode(path)
    if os.path.isdir(name):
        path = name = find_in_folder(name)
    if is_index(name) and identify_path(name) is not Kind.SAFETENSORS:
        shard_of = read_index(name)
        expect(lambda: sum(map(os.path.getsize, set(shard_of.values()))))
        yield from open_shards(name, shard_of, opener)
    else:
        with opener(path) as reader:
            expect(lambda: reader.file.size)
            yield reader, list(reader.entries.values())


def open_shards(
    index: str,
    shard_of: ShardIndex,
    opener: Opener = SafetensorsReader,
    *,
    strict: bool = False,
) -> Generator[tuple[SafetensorsReader, list[Entry]], None, None]:
    """A listed tensor may be in no shard, as a tied weight is.

    With `strict`, the index's total size has to show that no bytes are missing.
    """
    found_in: dict[str, str] = {}
    copies: set[str] = set()
    held = 0
    for shard in sorted(set(shard_of.values())):
        with opener(shard) as reader:
            # What the index leaves out is loaded too, as transformers loads it.
            entries = [e for e in reader.entries.values() if shard_of.get(e.name, shard) == shard]
            for entry in entries:
                if found_in.setdefault(entry.name, shard) != shard:
                    raise FormatError(
                        f"{index}: tensor {shown(entry.name)} is not listed, "
                        f"and is in both {found_in[entry.name]} and {shard}"
                    )
                held += entry.size
            if len(entries) < len(reader.entries):
                copies.update(reader.entries)
            yield reader, entries

    shard_of.refuse_if_replaced(index)
    absent = [name for name in shard_of if name not in found_in]
    misplaced = [name for name in absent if name in copies]
    for name in (misplaced or absent)[:1]:
        problem = f"{index}: tensor {shown(name)} is not in {shard_of[name]}"
        # An index counts tied weights once.
        if misplaced or (strict and not 0 < held == shard_of.total_size):
            raise FormatError(problem)
        if held < shard_of.total_size:
            warnings.warn(f"{problem}, so it was not loaded", stacklevel=1)


def read_index(path: str) -> ShardIndex:
    with File(path) as file:
        size, status = file.size, os.fstat(file._fileno())
        check_index_head(read_bytes(file, 0, min(size, HEAD_BYTES)), size, path)
        text = read_bytes(file, 0, size)
    try:
        return ShardIndex(*parse_index(text, path), status)
    except FileNotFoundError as error:
        raise MissingShardError(error.errno, error.strerror, error.filename) from None
