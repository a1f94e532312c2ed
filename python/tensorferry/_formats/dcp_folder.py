"""A torch.distributed.checkpoint folder, and how one checkpoint in it replaces another.

Data files are never overwritten: each save gives its own new names. Replacing the metadata
file, which names them, is the one step that changes what the folder holds.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from .._errors import ChecksumError, FormatError
from .._native import File, crc32
from .._whole_file import write
from .batch import read_bytes
from .safetensors_header import shown

METADATA = ".metadata"
# The attribute of a storage record that holds the CRC-32 of an item that is not a tensor.
CRC_ATTRIBUTE = "tensorferry_crc32"

_METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
_DATA_NAME = r"__\d+_\d+\.distcp"  # Ours and torch's alike.
# What a replacement is called while it is written, where there is no O_TMPFILE.
_TEMPORARY_NAME = re.compile(r"\.tensorferry-[0-9a-f]{16}-\d+\.tmp")
_ABANDONED_AFTER_S = 3600
# It follows the pickle, where pickle.load never looks.
_SEAL_MAGIC = b"\ntensorferry crc32 "
_SEAL_SIZE = len(_SEAL_MAGIC) + 8


def metadata_name(rank: int | None) -> str:
    """A save without collectives has one for each rank."""
    return METADATA if rank is None else f"__{rank}{METADATA}"


def metadata_names(folder: Path) -> list[str]:
    return sorted(filter(_METADATA_NAME.fullmatch, os.listdir(folder)))


def new_data_name(rank: int) -> str:
    return f"__{rank}_{int.from_bytes(os.urandom(8))}.distcp"


def data_path(folder: Path, name: object) -> Path:
    if not isinstance(name, str):
        raise FormatError(f"{folder}: its metadata gives a data file no proper name")
    if "\0" in name or name.startswith("/") or ".." in name.split("/"):
        raise FormatError(f"{folder}: its metadata names {shown(name)}, which is not in the folder")
    return folder / name


def check_range(label: str, offset: object, length: object, file_size: int) -> tuple[int, int]:
    if not (isinstance(offset, int) and isinstance(length, int) and offset >= 0 and length >= 0):
        raise FormatError(f"{label}: its metadata gives it no proper place")
    if offset + length > file_size:
        raise FormatError(
            f"{label}: it ends at byte {offset + length:,}, but the file has only {file_size:,}"
        )
    return offset, length


def read_metadata(path: Path) -> memoryview:
    """The pickle in a metadata file, checked if it was we who wrote it."""
    data = memoryview(_contents(path))
    pickled = data[:-_SEAL_SIZE]
    if bytes(data[-_SEAL_SIZE:-8]) != _SEAL_MAGIC:
        return data
    if bytes(data[-_SEAL_SIZE:]) != _seal(pickled):
        raise ChecksumError(f"{path}: the metadata does not match its checksum")
    return pickled


def make_folder(folder: Path, durable: bool) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in missing if durable else ():
        fd = os.open(made.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


class Save:
    """A save under way. While there is one, no other takes its files for a crash's leftovers.

    `rank` is given in a save without collectives. The other ranks then keep their own time,
    perhaps on machines that don't see our locks.
    """

    def __init__(self, folder: Path, rank: int | None) -> None:
        self._folder = folder
        self._rank = rank
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._close = weakref.finalize(self, os.close, self._fd)
        try:
            self._remove_leftovers()
            self._lock(fcntl.LOCK_SH)
        except BaseException:
            self.end()  # Or the error's traceback would keep every later save waiting.
            raise

    def publish(self, pickled: bytes, durable: bool) -> None:
        """Replace a metadata file, then remove what only the old checkpoint needed."""
        folder, name = self._folder, metadata_name(self._rank)
        try:
            # The common metadata file hides those of single ranks.
            replaced = metadata_names(folder) if name == METADATA else [name]
            old, new = self._named_by(replaced), _data_names(pickled)
            for data_name in new:
                os.stat(folder / data_name)  # Ranks that don't share a folder fail here.
            write(folder / name, pickled + _seal(pickled), durable=durable)
            self._remove(each for each in replaced if each != name)
            self._remove(old - new)
            self._remove_leftovers()
        finally:
            self.end()

    def end(self) -> None:
        if self._close.alive:
            self._lock(fcntl.LOCK_UN)  # Closing would leave it to any forked child.
            self._close()

    def _remove_leftovers(self) -> None:
        if not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            return
        names = os.listdir(self._folder)
        prefix = "" if self._rank is None else f"__{self._rank}_"
        ours = {
            name for name in names if name.startswith(prefix) and re.fullmatch(_DATA_NAME, name)
        }
        if ours:
            self._remove(ours - self._named_by(metadata_names(self._folder)))
        for name in filter(_TEMPORARY_NAME.fullmatch, names):
            with contextlib.suppress(OSError):
                path = self._folder / name
                # Its name does not say which rank's it is.
                if self._rank is None or time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_S:
                    _remove_unless_locked(path)

    def _named_by(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found |= _data_names(_contents(self._folder / name))
        return found

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            # The checkpoint is whole either way, and the next save tries again.
            with contextlib.suppress(OSError):
                os.unlink(self._folder / name)

    def _lock(self, operation: int) -> bool:
        """False if another save is in the way, or if there are no locks to tell by."""
        try:
            fcntl.flock(self._fd, operation)
        except OSError:
            return False
        return True


def _remove_unless_locked(path: Path) -> None:
    """A temporary file's writer locks it for as long as it lives."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        fd = os.open(path, os.O_RDWR | flags)  # NFS locks need write access.
    except PermissionError:
        fd = os.open(path, os.O_RDONLY | flags)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(fd), path.lstat()):
            os.unlink(path)
    finally:
        os.close(fd)


def _data_names(pickled: bytes | bytearray) -> set[str]:
    """A pickle holds each of its strings in one piece, so there is no need to load it."""
    return {name.decode() for name in re.findall(_DATA_NAME.encode(), pickled)}


def _contents(path: Path) -> bytearray:
    with File(path) as file:
        return read_bytes(file, 0, file.size)


def _seal(pickled: bytes | memoryview) -> bytes:
    return b"%s%08x" % (_SEAL_MAGIC, crc32(pickled))
