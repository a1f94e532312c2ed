"""Keeping freed tensors from piling up in the C library's heap.

glibc keeps freed blocks of up to 32 MiB, and often can't reuse one for the next aligned block of
the same size. Left alone, a stream of short-lived tensors holds on to far more than it uses.
"""

import ctypes
import mmap

_MOST_GROWTH = 16 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class HeapTrimmer:
    def __init__(self) -> None:
        self._baseline = _resident_bytes()

    def trim(self, bytes_in_use: int, slack: int = _MOST_GROWTH) -> None:
        """Give freed memory back to the system, if the process has grown by more than is in use."""
        if _malloc_trim and _resident_bytes() - bytes_in_use > self._baseline + slack:
            _malloc_trim(ctypes.c_size_t(0))
            self._baseline = max(self._baseline, _resident_bytes() - bytes_in_use)
