"""Memory to move, and data that a drive can neither compress nor deduplicate."""

import contextlib
import mmap

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

PAGE = 4096
MIB = 2**20
GIB = 2**30
HUGE_PAGE = 2 * MIB


def huge_buffer(size: int) -> Bytes:
    """Aligned, already touched memory, on huge pages if the kernel has them."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    buffer = whole[start : start + size]
    buffer.fill(0)
    return buffer


def warm_free_memory(size: int) -> None:
    """Touch and free this much. A hypervisor takes idle pages back, and returns them slowly."""
    huge_buffer(size)


def fill(memory: Bytes, edition: int = 0) -> None:
    """Fill whole pages with noise. No two pages are alike, within or between editions."""
    noise = np.frombuffer(np.random.default_rng(0).bytes(4 * MIB), np.uint8)
    for start in range(0, memory.size, noise.size):
        part = memory[start : start + noise.size]
        part[:] = noise[: part.size]
    first_words = memory.view(np.uint64)[:: PAGE // 8]
    first_words[:] = np.arange(first_words.size, dtype=np.uint64) + np.uint64(edition << 40)


def same(left: Bytes, right: Bytes) -> bool:
    """Compare whole pages, with no temporary as large as they are."""
    return left.size == right.size and all(
        np.array_equal(left[at : at + MIB].view(np.uint64), right[at : at + MIB].view(np.uint64))
        for at in range(0, left.size, MIB)
    )
