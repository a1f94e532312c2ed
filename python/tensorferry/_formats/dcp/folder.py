"""A torch.distributed.checkpoint folder, and how one checkpoint in it replaces another.

Data files are never overwritten: each save gives its own new names. Replacing the metadata
file, which names them, is the one step that changes what the folder holds.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ..._errors import ChecksumError, FormatError
from ..._io.batch import read_bytes
from ..._io.whole_file import write
from ..._native import File, crc32, is_local, open_replacement
from ..kinds import shown
from . import owner

METADATA = ".metadata"
# The attribute of a storage record that holds the CRC-32 of an item that is not a tensor.
CRC_ATTRIBUTE = "tensorferry_crc32"

_METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
_DATA_NAME = r"__\d+_\d+\.distcp"  # Ours and torch's alike.
_MARKED_NAME = re.compile(rf"__\d+_(\d{{{owner.MARK_DIGITS}}})\.distcp")
# What a replacement is called just before its rename, on a local file system.
_TEMPORARY_NAME = re.compile(r"\.tensorferry-[0-9a-f]{16}-\d+\.tmp")
_NO_DIRECTORY_SYNC = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM, errno.EACCES)
# It follows the pickle, where pickle.load never looks.
_TRAILER_MAGIC = b"\ntensorferry crc32 "
_TRAILER_SIZE = len(_TRAILER_MAGIC) + 8


def metadata_name(rank: int | None) -> str:
    """A save without collectives has one for each rank."""
    return METADATA if rank is None else f"__{rank}{METADATA}"


def metadata_names(folder: Path) -> list[str]:
    return sorted(filter(_METADATA_NAME.fullmatch, os.listdir(folder)))


def is_part_of_checkpoint(name: str) -> bool:
    return bool(_METADATA_NAME.fullmatch(name) or re.fullmatch(_DATA_NAME, name))


def refuse_part(path: str) -> None:
    """On its own it would pass for a damaged zip, or for torch's legacy format."""
    if is_part_of_checkpoint(os.path.basename(path)) and os.path.isfile(path):
        raise FormatError(f"{path}: it is one part of a distributed checkpoint: name its folder")


def new_data_name(folder: Path, rank: int) -> str:
    """Where locks may not reach every host, the name says who made the file."""
    return (
        f"__{rank}_{int.from_bytes(os.urandom(8)) if is_local(folder) else owner.new_mark()}.distcp"
    )


def data_path(folder: Path, name: object) -> Path:
    if not isinstance(name, str):
        raise FormatError(f"{folder}: its metadata gives a data file no proper name")
    if "\0" in name or name.startswith("/") or ".." in name.split("/"):
        raise FormatError(f"{folder}: its metadata names {shown(name)}, which is not in the folder")
    return folder / name


def read_metadata(path: Path) -> memoryview:
    """The pickle in a metadata file, checked if it was we who wrote it."""
    with File(path) as file:
        data = memoryview(read_bytes(file, 0, file.size))
    pickled = data[:-_TRAILER_SIZE]
    if bytes(data[-_TRAILER_SIZE:-8]) != _TRAILER_MAGIC:
        return data
    if bytes(data[-_TRAILER_SIZE:]) != _trailer(pickled):
        raise ChecksumError(f"{path}: the metadata does not match its checksum")
    return pickled


def make_folder(folder: Path, durable: bool) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in missing if durable else ():
        fd = os.open(made.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in _NO_DIRECTORY_SYNC:
                raise OSError(error.errno, error.strerror, str(made.parent)) from None
        finally:
            os.close(fd)


def remove_own_leftovers(folder: Path, rank: int | None) -> None:
    """Remove the data files that dead processes of this host left, and no checkpoint names."""
    prefix = "" if rank is None else f"__{rank}_"
    with contextlib.suppress(OSError):  # The next save tries again.
        dead = {
            found[0]
            for found in map(_MARKED_NAME.fullmatch, os.listdir(folder))
            if found
            and found[0].startswith(prefix)
            and owner.is_leftover(found[1], folder / found[0])
        }
        if dead:
            # Read only now that those processes can publish nothing more.
            named = _named_by(folder, metadata_names(folder))
            # If one is missing, this host has cached a metadata file that another has replaced.
            if named <= set(os.listdir(folder)):
                _remove(folder, dead - named)


class Save:
    """A save under way. While there is one, no other takes its files for a crash's leftovers.

    `rank` is given in a save without collectives. The other ranks then keep their own time,
    perhaps on machines that don't see our locks. So locks count only on a local file system.
    """

    _fd: int | None = None

    def __init__(self, folder: Path, rank: int | None, atomic: bool | None = None) -> None:
        self._folder = folder
        self._rank = rank
        self._atomic = atomic
        self._is_local = is_local(folder)
        if atomic:  # Refuses now what it would refuse after all the data. Dropping it undoes it.
            open_replacement(folder / metadata_name(rank), atomic=True)
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._remove_leftovers()
        self._lock(fcntl.LOCK_SH)

    def __del__(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def publish(self, pickled: bytes, durable: bool) -> None:
        """Replace a metadata file, then remove what only the old checkpoint needed."""
        folder, name = self._folder, metadata_name(self._rank)
        try:
            # The common metadata file hides those of single ranks.
            replaced = metadata_names(folder) if name == METADATA else [name]
            old, new = _named_by(folder, replaced), _data_names(pickled)
            try:
                for data_name in new:
                    os.stat(folder / data_name)  # Ranks that don't share a folder fail here.
                write(
                    folder / name, pickled + _trailer(pickled), durable=durable, atomic=self._atomic
                )
            except BaseException:
                with contextlib.suppress(OSError):
                    _remove(folder, new - old - _named_by(folder, [name]))
                raise
            _remove(folder, (each for each in replaced if each != name))
            _remove(folder, old - new)
            self._remove_leftovers()
        finally:
            self.end()

    def end(self) -> None:
        self._lock(fcntl.LOCK_UN)  # Closing would leave it to any forked child.

    def _remove_leftovers(self) -> None:
        # If no save is under way after this listing, all that made its files have ended.
        names = os.listdir(self._folder)
        if not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_UN):
            return
        prefix = "" if self._rank is None else f"__{self._rank}_"
        ours = {
            name
            for name in names
            if name.startswith(prefix)
            and re.fullmatch(_DATA_NAME, name)
            and not _MARKED_NAME.fullmatch(name)
        }
        if ours:
            _remove(self._folder, ours - _named_by(self._folder, metadata_names(self._folder)))
        for name in filter(_TEMPORARY_NAME.fullmatch, names):
            with contextlib.suppress(OSError):
                path = self._folder / name
                # Its name does not say which rank's it is.
                if (
                    self._rank is None
                    or time.time() - path.lstat().st_mtime > owner.ABANDONED_AFTER_S
                ):
                    _remove_unless_locked(path)

    def _lock(self, *operations: int) -> bool:
        """False if another save is in the way, or if there are no locks to tell by."""
        if not self._is_local or self._fd is None:
            return False
        try:
            # No signal handler runs between these. Its own save would wait for ours for ever.
            list(map(partial(fcntl.flock, self._fd), operations))
        except OSError:
            return False
        return True


def _named_by(folder: Path, names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        # To its end, and not by its size, which a mount may have cached from an earlier one.
        with contextlib.suppress(FileNotFoundError):
            found |= _data_names((folder / name).read_bytes())
    return found


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        # The checkpoint is whole either way, and the next save tries again.
        with contextlib.suppress(OSError):
            os.unlink(folder / name)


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


def _trailer(pickled: bytes | memoryview) -> bytes:
    return b"%s%08x" % (_TRAILER_MAGIC, crc32(pickled))
