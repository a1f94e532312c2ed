"""Huge pages for heap memory that is trimmed and touched again. A refusal only costs time."""

import ctypes
import mmap
import resource

_HUGE_PAGE = 2 << 20
_IN_HEAP = 30 << 20  # glibc maps a block of 32 MiB apart, unless the heap has room for it.
_MOST_ROOMS = 3
_rooms: list[int] = []

_libc, _address, _size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, _address, _size, ctypes.c_int)(("madvise", _libc))
_malloc = ctypes.CFUNCTYPE(_address, _size)(("malloc", _libc))
_realloc = ctypes.CFUNCTYPE(_address, _address, _size)(("realloc", _libc))
_free = ctypes.CFUNCTYPE(None, _address)(("free", _libc))
_sbrk = ctypes.CFUNCTYPE(_address, ctypes.c_ssize_t)(("sbrk", _libc))


def prefer_huge_pages(address: int, nbytes: int) -> None:
    if nbytes >= _HUGE_PAGE:
        lead = address % mmap.PAGESIZE
        _madvise(address - lead, lead + nbytes, mmap.MADV_HUGEPAGE)


def keep_heap_room(nbytes: int) -> None:
    """Leave that much free address space in the heap, marked for huge pages, and untouched.

    Backward makes its large tensors where the saved ones were. With those on disk there is no
    such place, so malloc would map each one afresh, in small pages. Small blocks that last cut a
    room up, so it is replaced, but only a few times: none is ever given back.
    """
    if nbytes <= _IN_HEAP or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return
    if not _mark_room(nbytes) and sum(_rooms) + nbytes <= _MOST_ROOMS * nbytes:
        _grow_heap(nbytes)
        _mark_room(nbytes)


def _is_in_heap(block: int | None) -> bool:
    """Never on a thread that has an arena of its own, or with another allocator."""
    return block is not None and block < _sbrk(0)


def _mark_room(nbytes: int) -> bool:
    block = _malloc(nbytes)
    if has_room := _is_in_heap(block):
        prefer_huge_pages(block, nbytes)
    _free(block)
    return has_room


def _grow_heap(nbytes: int) -> None:
    _free(_malloc(_IN_HEAP))  # glibc takes a size from the heap once it has unmapped one.
    end, size = _sbrk(0) + nbytes, nbytes
    blocks: list[int] = []
    while size >= _IN_HEAP:
        block = _malloc(size)
        if not _is_in_heap(block):
            _free(block)
            # Old rooms are filled with few blocks, since each one's header takes a huge page.
            size = max(size // 2, _IN_HEAP) if size > _IN_HEAP else 0
        elif block < end:
            blocks.append(block)
        else:
            _realloc(block, 1)  # Never freed, so that the heap can't shrink past it.
            _rooms.append(nbytes)
            break
    for block in blocks:
        _free(block)
