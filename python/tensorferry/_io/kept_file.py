"""Files that stay open for long, in greater numbers than a process has descriptors."""

from __future__ import annotations

import errno
import os
import resource
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .._native import File, open_shared

# Each may hold two descriptors, and the program needs the rest.
_SHARE_OF_DESCRIPTORS = 8
_open: set[weakref.ref[KeptFile]] = set()


class _Trace(NamedTuple):
    """What leads back to a file. The mapping keeps it alive, should it lose its name."""

    path: str
    status: os.stat_result
    mapping: memoryview


class KeptFile:
    """A file to read, which gives up its descriptor when too many are open."""

    def __init__(self, file: File, *, cached: bool = False) -> None:
        self._cached = cached
        self._trace: _Trace | None = None
        self._hold(file)

    def open(self, ranges: Iterable[tuple[int, int]]) -> File:
        """A File that has this one's bytes at each (offset, size), whatever became of its path."""
        file, trace = self._file, self._trace
        if file is not None:
            return file
        assert trace
        with suppress(OSError):
            file = open_shared(trace.path, self._cached)
            if os.path.samestat(os.fstat(file._fileno()), trace.status):
                self._hold(file)
                return file
        return _copy_ranges(trace, ranges)

    def close(self) -> None:
        if (file := self._file) is not None:
            file.close()

    def _hold(self, file: File) -> None:
        most = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS)
        while len(_open) >= most:
            # Another thread came first, or the file is closed or can't be mapped.
            with suppress(KeyError, ValueError, OSError):
                if (other := _open.pop()()) is not None:
                    other._let_go()
        self._file: File | None = file
        _open.add(weakref.ref(self, _open.discard))  # A callback in Python could swallow a Ctrl-C.

    def _let_go(self) -> None:
        """The descriptor closes once no read is using it."""
        if (file := self._file) is not None and self._trace is None:
            status = os.fstat(file._fileno())
            path = os.readlink(f"/proc/self/fd/{file._fileno()}")
            self._trace = _Trace(path, status, memoryview(file._map(status.st_size)))
        self._file = None


def _copy_ranges(trace: _Trace, ranges: Iterable[tuple[int, int]]) -> File:
    """A sparse file in memory. The kernel copies, so a page that is gone raises no SIGBUS."""
    with open(os.memfd_create("tensorferry"), "wb", buffering=0) as copy:
        copy.truncate(len(trace.mapping))
        try:
            for offset, size in ranges:
                end = offset + size
                while offset < end:
                    offset += os.pwrite(copy.fileno(), trace.mapping[offset:end], offset)
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
            raise EOFError(f"{trace.path}: byte {offset:,} can no longer be read") from None
        return open_shared(f"/proc/self/fd/{copy.fileno()}")
