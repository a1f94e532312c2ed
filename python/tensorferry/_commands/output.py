"""Showing what came from a checkpoint, which may hold anything."""

from __future__ import annotations

import os
import sys

OK, FAILED, USAGE = 0, 1, 2
# What a bad or unreadable checkpoint raises.
FAILURES = (OSError, EOFError, ValueError, ImportError, MemoryError)


def one_line(text: str) -> str:
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def complain(message: str) -> None:
    print(one_line(f"tensorferry: {message}"), file=sys.stderr)


def complain_of(error: BaseException, path: str) -> int:
    """`path` is named if the error names none."""
    if isinstance(error, OSError) and not isinstance(error, ValueError):
        path, message = os.fsdecode(error.filename or path), str(error.strerror or error)
    else:
        message = str(error) or "out of memory"
        path = "" if path in message else path
    complain(f"{path}: {message}" if path else message)
    return FAILED


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def text_of_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} EiB"
