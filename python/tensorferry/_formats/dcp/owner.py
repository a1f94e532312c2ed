"""Digits for a file's name that say which process made it, where locks can't say so."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from ..._native import crc32

ABANDONED_AFTER_S = 3600
# The host; the boot and namespace in which the pid has a meaning; the pid; its start; and chance.
_MARK = re.compile(r"(\d{10})(\d{10})(\d{7})(\d{12})\d{20}")
MARK_DIGITS = 59


def new_mark() -> str:
    start, chance = _start_of("self"), int.from_bytes(os.urandom(8))
    scope = 0 if start is None else _scope()
    return f"{_host():010}{scope:010}{os.getpid():07}{start or 0:012}{chance:020}"


def is_leftover(mark: str, path: Path) -> bool:
    """Whether this host made the file, in a process that has ended."""
    found = _MARK.fullmatch(mark)
    if not found:
        return False
    host, scope, pid, start = map(int, found.groups())
    if host != _host() or not pid:
        return False
    if not scope or scope != _scope():  # From before a reboot, or from another container.
        return time.time() - path.lstat().st_mtime > ABANDONED_AFTER_S
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _start_of(str(pid)) not in (start, None)


def _host() -> int:
    return crc32(os.fsencode(os.uname().nodename))


def _scope() -> int:
    """0 if /proc can't tell."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
            return crc32(boot + os.readlink(b"/proc/self/ns/pid"))
    return 0


def _start_of(process: str) -> int | None:
    """In ticks since the boot: -1 for a zombie, and None if that is not to be had."""
    try:
        fields = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return -1 if fields[0] == b"Z" else int(fields[19])
