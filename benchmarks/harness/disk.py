"""Put a drive in the same state before every turn: cache cold, nothing owed, not rested."""

import contextlib
import ctypes
import errno
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import buffers

BUILD_DIRECTORY = Path(__file__).resolve().parents[2] / "build"


@contextlib.contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def scratch_directory(parent: Path | None) -> Iterator[Path]:
    """A directory of our own, removed also after Ctrl-C or SIGTERM.

    The default parent is build/, because /tmp is often in memory.
    """
    if parent is None:
        parent = BUILD_DIRECTORY
        parent.mkdir(exist_ok=True)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="tensorferry-", dir=parent) as name:
            yield Path(name).resolve()
    finally:
        signal.signal(signal.SIGTERM, previous)


def fsync(path: Path) -> None:
    with opened(path) as fd:
        os.fsync(fd)


def drop_cache(path: Path) -> None:
    """Evict one file from the page cache. Needs no privilege and spares other files."""
    with opened(path) as fd:
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def read_through_cache(path: Path) -> None:
    scratch = bytearray(4 * buffers.MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(scratch):
            pass


def block_device(path: Path) -> Path:
    """Where sysfs describes the path's drive. Absent for tmpfs, overlays and the like."""
    device = path.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def settle(directory: Path, *, patience_s: float = 5) -> None:
    """Wait out what earlier turns left behind: dirty pages, the journal, discards."""
    with opened(directory) as fd:
        if ctypes.CDLL(None, use_errno=True).syncfs(fd) != 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), str(directory))

    # A deleted file's discards start only after the commit, and nothing waits for them.
    counters = block_device(directory) / "stat"
    deadline = time.monotonic() + patience_s
    before = None
    while counters.exists() and time.monotonic() < deadline:
        fields = counters.read_text().split()
        in_flight, discards = int(fields[8]), fields[11:14]
        if in_flight == 0 and discards == before:
            return
        before = discards
        time.sleep(0.01)


class LeadIn:
    """A `before_each` that settles the drive, then works it right up to the starting gun.

    A rested drive may have a burst allowance, or be slow to wake. Contenders take unequal
    time to prepare and to check, so each starts behind the same stretch of I/O instead.
    """

    def __init__(self, directory: Path, size: int) -> None:
        self._path = directory / "lead-in"
        self._memory = buffers.huge_buffer(size)
        buffers.fill(self._memory)
        self._path.touch()
        self.for_writes()

    def for_reads(self) -> None:
        settle(self._path.parent)
        read_direct(self._path, self._memory)

    def for_writes(self) -> None:
        settle(self._path.parent)
        write_direct(self._path, self._memory)


def takes_direct_io(directory: Path) -> bool:
    path = directory / "probe"
    try:
        write_direct(path, buffers.huge_buffer(buffers.PAGE))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    finally:
        path.unlink(missing_ok=True)
    return True


def read_direct(path: Path, memory: buffers.Bytes) -> None:
    """Fill aligned memory from the start of a file, past the page cache."""
    with opened(path, os.O_RDONLY | os.O_DIRECT) as fd:
        done = 0
        while done < memory.size:
            count = os.preadv(fd, [memory[done:].data], done)
            if count == 0:
                raise EOFError(f"{path} has {done} bytes, not {memory.size}")
            done += count


def write_direct(path: Path, memory: buffers.Bytes) -> None:
    """Write aligned memory to the start of a file, past the page cache, and sync it."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT) as fd:
        done = 0
        while done < memory.size:
            done += os.pwrite(fd, memory[done:].data, done)
        os.fsync(fd)
