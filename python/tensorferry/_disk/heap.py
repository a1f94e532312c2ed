"""Keeping freed tensors from piling up in the C library's heap.

glibc keeps freed blocks of up to 32 MiB, and often can't reuse one for the next aligned block of
the same size. Left alone, a stream of short-lived tensors holds on to far more than it uses.
"""

import ctypes
import mmap

USUAL_SLACK = 16 << 20
_USAGE = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _USAGE.split()]


_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)
if _mallinfo := getattr(_libc, "mallinfo2", None):
    _mallinfo.restype = _Usage


def bytes_in_heap() -> int:
    """In blocks that are in use, and that it would keep once freed. 0 before glibc 2.33."""
    return int(_mallinfo().uordblks) if _mallinfo else 0


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class HeapTrimmer:
    def __init__(self) -> None:
        self._baseline = _resident_bytes()

    def trim(self, bytes_in_use: int, slack: int = USUAL_SLACK) -> None:
        """Give freed memory back to the system, if the process has grown by more than is in use."""
        if _malloc_trim and _resident_bytes() - bytes_in_use > self._baseline + slack:
            _malloc_trim(ctypes.c_size_t(0))
            self._baseline = max(self._baseline, _resident_bytes() - bytes_in_use)
