"""The files that a handle has work on, and what became of that work."""

import errno
import fcntl
import os
from collections import deque

from torch import Tensor

from .._native import Engine, File, Request, default_engine
from .._types import AnyPath

# A device and an inode, or the name of a file that was opened without looking those up.
_Identity = tuple[int, int] | str | bytes

_MOST_OPEN_FILES = 96
_MOST_HELD_READS = 32


class OpenFile:
    __slots__ = ("file", "has_held_reads", "is_writable", "name", "requests")

    def __init__(self, file: File, is_writable: bool, name: str | bytes) -> None:
        self.file = file
        self.is_writable = is_writable
        self.name = name
        self.requests: list[Request] = []
        self.has_held_reads = False


class OpenFiles:
    """One File for each inode, since the engine orders requests only within a File.

    A name is looked up anew each time, so it means the file that it names at that moment.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[_Identity, OpenFile] = {}
        self._names: set[str | bytes] = set()  # Of all that were opened since `finish_all`.
        self._has_writers = False  # Likewise.
        self._held: deque[tuple[OpenFile, Tensor, int]] = deque()
        self._failure: Exception | None = None
        self._failure_count = 0

    def by_path(self, path: AnyPath, writable: bool) -> OpenFile:
        path = os.fspath(path)
        return self._get(path, path, writable)

    def for_small_read(self, path: AnyPath) -> OpenFile:
        """Looking up the inode costs a third of such a read, and matters only beside writes."""
        path = os.fspath(path)
        if self._has_writers or path in self._names:
            return self._get(path, path, False)
        self._make_room()
        try:
            opened = self._open[path] = OpenFile(self._open_file(path, False), False, path)
        except OSError:
            return self._get(path, path, False)  # Which knows what to do about it.
        self._names.add(path)
        return opened

    def by_descriptor(self, fd: int) -> OpenFile:
        """For writing. It is opened again, as a write-only descriptor can't read an edge block."""
        link = f"/proc/self/fd/{fd}"
        try:
            access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        except (OSError, ValueError, OverflowError):
            raise OSError(errno.EBADF, f"descriptor {fd} is not open") from None
        name = os.readlink(link)
        if access == os.O_RDONLY:
            raise OSError(errno.EBADF, f"descriptor {fd} is not open for writing", name)
        try:
            return self._get(link, name, True)
        except OSError as error:
            error.filename = name
            raise

    def hold_read(self, opened: OpenFile, into: Tensor, offset: int) -> None:
        """Start it with the next few: waking a worker costs more than a small read does."""
        opened.has_held_reads = True
        self._held.append((opened, into, offset))
        if len(self._held) == _MOST_HELD_READS:
            self.start_held_reads()

    def start_held_reads(self) -> None:
        held = self._held
        while held:
            opened, into, offset = held[0]
            try:
                opened.requests.append(opened.file.read(into, offset))
            except Exception as error:
                self._keep(error, opened)
            held.popleft()
            opened.has_held_reads = False

    def finish_all(self) -> None:
        """Wait for every request and close every file. Failures are kept for later."""
        self.start_held_reads()
        while self._open:
            self._finish(next(iter(self._open)))
        self._names.clear()
        self._has_writers = False

    def close_idle(self) -> None:
        self.start_held_reads()
        for identity in [key for key, opened in self._open.items() if not opened.requests]:
            self._finish(identity)
        if not self._open:
            self.finish_all()

    def raise_failure(self) -> None:
        failure, others = self._failure, self._failure_count - 1
        self._failure, self._failure_count = None, 0
        if failure is not None:
            if others:
                failure.add_note(f"{others} more of this handle's operations failed")
            try:
                raise failure
            finally:
                del failure  # Or its traceback would keep the caller's tensors in a cycle.

    def _get(self, path: str | bytes, name: str | bytes, writable: bool) -> OpenFile:
        if writable and not self._has_writers:
            for unidentified in [key for key in self._open if not isinstance(key, tuple)]:
                self._finish(unidentified)
        while True:
            try:
                identity = _identify(path, create=writable)
                opened = self._open.get(identity)
                if opened is not None:
                    if opened.is_writable or not writable:
                        return opened
                    self._finish(identity)
                self._make_room()
                opened = OpenFile(self._open_file(path, writable), writable, name)
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._open:
                    raise
                self.finish_all()
                continue
            if _identify(path, create=writable) == identity:
                self._open[identity] = opened
                self._names.add(path)
                self._has_writers |= writable
                return opened
            opened.file.close()  # Replaced meanwhile: this could be either file.

    def _make_room(self) -> None:
        if len(self._open) >= _MOST_OPEN_FILES:
            self._finish(next(iter(self._open)))

    def _open_file(self, path: str | bytes, writable: bool) -> File:
        try:
            return File(path, "r+" if writable else "r", engine=self._engine)
        except OSError as error:
            if error.errno != errno.EINVAL or default_engine().direct is not None:
                raise
        # No direct I/O here, and nobody insisted on it.
        return File(path, "r+" if writable else "r")

    def _finish(self, identity: _Identity) -> None:
        """After Ctrl-C this can be called again."""
        opened = self._open[identity]
        if opened.has_held_reads:
            self.start_held_reads()
        failures: list[Exception] = []
        try:
            opened.file.close()  # One sleep for all of its requests.
        except OSError as error:
            failures.append(error)
        of_requests: list[Exception] = []
        for request in opened.requests:
            try:
                request.wait()
            except Exception as error:
                of_requests.append(error)
        del self._open[identity]

        # Closing repeats the failure of a write.
        for failure in of_requests or failures:
            self._keep(failure, opened)

    def _keep(self, failure: Exception, opened: OpenFile) -> None:
        if isinstance(failure, OSError):
            failure.filename = opened.name
        self._failure = self._failure or failure.with_traceback(None)
        self._failure_count += 1


def _identify(path: str | bytes, create: bool) -> _Identity:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not create:
            raise
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
        status = os.stat(path)
    return status.st_dev, status.st_ino
