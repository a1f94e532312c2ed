"""Finding the checkpoints at a path, and handing each to its format's check."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator

from .._errors import FormatError
from .._formats.dcp.folder import is_part_of_checkpoint, refuse_part
from .._formats.dcp.verify import verify_dcp
from .._formats.kinds import Kind, identify_path, wrong_kind
from .._formats.report import Report, combine
from .._formats.safetensors.reader import SafetensorsReader
from .._formats.safetensors.shards import (
    INDEX_SUFFIX,
    ShardIndex,
    is_index,
    open_shards,
    read_index,
)
from .._formats.zip.verify import verify_zip
from .._native import refuse_missing_shards
from .._types import AnyPath

_SAFETENSORS_SUFFIX = ".safetensors"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar")
_VAGUE_SUFFIX = ".bin"  # torch.save's on Hugging Face, and anything at all elsewhere.
_INDEX_SUFFIXES = (_SAFETENSORS_SUFFIX + INDEX_SUFFIX, _VAGUE_SUFFIX + INDEX_SUFFIX)
_FAILED_DOWNLOADS = (Kind.LFS_POINTER, Kind.HTML, Kind.EMPTY)


def verify_path(path: AnyPath) -> Report:
    name = os.fsdecode(path)
    if os.path.isdir(name):
        return _verify_folder(name)
    if is_index(name) and identify_path(name) not in (Kind.SAFETENSORS, Kind.ZIP):
        return _verify_shards(name, read_index(name))
    refuse_part(name)
    return _verify_file(name)


def _verify_file(path: str) -> Report:
    kind = identify_path(path)
    if kind is Kind.ZIP:
        return verify_zip(path)
    if kind is Kind.SAFETENSORS or path.endswith(_SAFETENSORS_SUFFIX):
        with SafetensorsReader(path) as reader:
            return _verify_safetensors(reader)
    if kind is Kind.PICKLE:
        raise FormatError(
            f"{path}: can't be verified: a bare pickle, such as torch.save's legacy format, "
            "has no checksums, and only loading it shows its structure"
        )
    raise wrong_kind(path, kind, "a safetensors file or a torch zip")


def _verify_safetensors(reader: SafetensorsReader) -> Report:
    reader.check()
    checksummed = len(reader.checksums or ())
    return Report("safetensors", 1, len(reader.entries), reader.file.size, checksummed)


def _verify_shards(index: str, shard_of: ShardIndex) -> Report:
    shards = sorted(set(shard_of.values()))
    if not shards:
        raise FormatError(f"{index}: the shard index lists no tensors")
    if identify_path(shards[0]) in (Kind.ZIP, Kind.PICKLE):
        return combine([_verify_file(shard) for shard in shards])
    files = open_shards(index, shard_of, strict=True)
    return combine([_verify_safetensors(reader) for reader, _ in files])


def _verify_folder(top: str) -> Report:
    reports: list[Report] = []
    skipped: list[str] = []
    for folder, subfolders, names in os.walk(top, onerror=_raise):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if any(map(is_part_of_checkpoint, names)):
            reports.append(verify_dcp(folder))
        paths = [os.path.join(folder, name) for name in sorted(names) if not name.startswith(".")]
        reports.extend(_verify_files(paths, skipped))
        refuse_missing_shards(folder)
    if not reports:
        raise FileNotFoundError(errno.ENOENT, "No checkpoint that can be verified in folder", top)
    return combine(reports, skipped)


def _verify_files(paths: list[str], skipped: list[str]) -> Iterator[Report]:
    """Check those of one folder's files that are named like checkpoints, each one once."""
    indexed: set[str] = set()
    for index in _ending_in(paths, _INDEX_SUFFIXES):
        shard_of = read_index(index)
        shards = set(shard_of.values())
        if not any(identify_path(shard) is Kind.PICKLE for shard in shards):
            indexed |= shards
            yield _verify_shards(index, shard_of)
    for path in _ending_in(paths, (_SAFETENSORS_SUFFIX, _VAGUE_SUFFIX, *_TORCH_SUFFIXES)):
        if path in indexed:
            continue
        if _has_no_check(path):
            skipped.append(path)
        else:
            yield _verify_file(path)


def _has_no_check(path: str) -> bool:
    """Whether a file may be sound, in a format that we can't check."""
    kind = identify_path(path)
    if path.endswith(_VAGUE_SUFFIX):
        return kind not in (Kind.ZIP, Kind.SAFETENSORS, *_FAILED_DOWNLOADS)
    return path.endswith(_TORCH_SUFFIXES) and kind in (Kind.PICKLE, Kind.TAR)


def _ending_in(paths: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    return [path for path in paths if path.endswith(suffixes)]


def _raise(error: OSError) -> None:
    raise error
