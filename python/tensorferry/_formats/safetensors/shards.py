"""Sharded models: an index that says which file holds each tensor."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Collection, Generator
from typing import Any

from ..._errors import FormatError
from ..._io.batch import read_bytes
from ..._io.progress import expect
from ..._native import File
from ..._types import AnyPath
from ..kinds import Kind, identify_file, identify_path, shown, wrong_kind
from .header import MOST_HEADER_BYTES, Entry
from .reader import SafetensorsReader

INDEX_SUFFIX = ".index.json"
_SUFFIX = ".safetensors"
_NUMBERED_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.(?:safetensors|bin)")


class MissingShardError(FileNotFoundError, FormatError):
    """Either the index is wrong or the file is gone, and a caller may be catching either."""


def is_index(path: str) -> bool:
    return path.lower().endswith(".json")


def find_model(path: AnyPath) -> str:
    """The file or the index that a path means."""
    name = os.fsdecode(path)
    return _find_model(name) if os.path.isdir(name) else name


def open_each(
    path: AnyPath, opener: Callable[[AnyPath], SafetensorsReader] = SafetensorsReader
) -> Generator[tuple[SafetensorsReader, list[Entry]], None, None]:
    """Open each file of a model in turn, with the entries to take from it.

    `path` is a safetensors file, an index, or a folder that holds one model.
    """
    name = os.fsdecode(path)
    if os.path.isdir(name):
        path = name = _find_model(name)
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
    shard_of: dict[str, str],
    opener: Callable[[AnyPath], SafetensorsReader] = SafetensorsReader,
) -> Generator[tuple[SafetensorsReader, list[Entry]], None, None]:
    names_in: dict[str, list[str]] = {}
    for name, shard in shard_of.items():
        names_in.setdefault(shard, []).append(name)
    found_in: dict[str, str] = {}
    for shard, names in sorted(names_in.items()):
        with opener(shard) as reader:
            for name in names:
                if name not in reader.entries:
                    raise FormatError(f"{index}: tensor {shown(name)} is not in {shard}")
            # What the index leaves out is loaded too, as transformers loads it.
            entries = [e for e in reader.entries.values() if shard_of.get(e.name, shard) == shard]
            for entry in entries:
                if found_in.setdefault(entry.name, shard) != shard:
                    raise FormatError(
                        f"{index}: tensor {shown(entry.name)} is not listed, "
                        f"and is in both {found_in[entry.name]} and {shard}"
                    )
            yield reader, entries


def read_index(path: str) -> dict[str, str]:
    """The path of the shard that holds each tensor. Every one of them exists."""
    index = _read_json(path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise FormatError(f"{path}: not a shard index: it has no weight_map object")
    paths: dict[str, str] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise FormatError(f"{path}: the shard of {shown(name)} is {shown(shard)}, not a name")
        if shard not in paths:
            paths[shard] = _locate(path, shard)
    return {name: paths[shard] for name, shard in weight_map.items()}


def _read_json(path: str) -> Any:
    with File(path) as file:
        kind, size = identify_file(file), file.size
        if kind not in (Kind.JSON, Kind.UNKNOWN):
            raise wrong_kind(path, kind, "a shard index")
        if size > MOST_HEADER_BYTES:
            raise FormatError(f"{path}: a shard index may have {MOST_HEADER_BYTES:,} bytes at most")
        text = read_bytes(file, 0, size)
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the shard index is not valid JSON: {error}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs:
        if result[key] is not value and result[key] != value:
            raise ValueError(f"{shown(key)} is given two values")
    return result


def _locate(index: str, shard: str) -> str:
    parts = [part for part in shard.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or shard.startswith("/") or not _is_file_name(shard):
        raise _outside(index, shard)
    # Links stay unresolved: those in a Hugging Face snapshot lead to a folder of hashes.
    path = os.path.join(os.path.dirname(index), *parts)
    try:
        if stat.S_ISREG(os.stat(path).st_mode):
            return path
    except FileNotFoundError:
        raise MissingShardError(errno.ENOENT, f"{index} names a missing shard", path) from None
    except OSError as error:
        if error.errno not in (errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
    raise _outside(index, shard)


def _outside(index: str, shard: str) -> FormatError:
    return FormatError(f"{index}: the shard {shown(shard)} is not a file in the index's folder")


def _is_file_name(text: str) -> bool:
    try:
        return 0 not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _find_model(folder: str) -> str:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    # In the order that transformers looks, and then under any other name.
    for candidates in (
        [name for name in names if name == f"model{_SUFFIX}"],
        [name for name in names if name == f"model{_SUFFIX}{INDEX_SUFFIX}"],
        [name for name in names if name.endswith(_SUFFIX + INDEX_SUFFIX)],
        [name for name in names if name.endswith(_SUFFIX)],
    ):
        if len(candidates) > 1:
            raise FormatError(
                f"{folder}: no one index or file to load: name one of {shown(candidates)}"
            )
        if candidates:
            refuse_missing_shards(folder, candidates)
            return os.path.join(folder, candidates[0])
    raise FileNotFoundError(errno.ENOENT, "No safetensors file or shard index in folder", folder)


def refuse_missing_shards(folder: str, names: Collection[str]) -> None:
    """An unfinished download can leave some numbered shards, and no index to miss the others."""
    found = Counter(
        (match[1], int(match[2])) for match in map(_NUMBERED_SHARD.fullmatch, names) if match
    )
    for (stem, total), count in found.items():
        if count < total:
            raise FormatError(f"{folder}: it holds only {count} of the {total} shards of {stem!r}")
