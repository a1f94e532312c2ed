"""What DeepSpeed's AsyncIOBuilder loads. Every name and default here is DeepNVMe's."""

import operator
from typing import Any

from torch import Tensor

from .._io.memory import PAGE
from .._native import Engine, default_engine
from .._native import crc32 as _crc32
from .._types import AnyPath
from . import _pin_memory
from ._queue import Queue
from ._utils import flat_bytes, require_tensor

_SECTOR = 512


class aio_handle:
    """Reads and writes that take effect in order. Dropping it finishes them."""

    def __init__(
        self,
        block_size: int = 1024 * 1024,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        self._block_size = _at_least(1, block_size, "block_size")
        self._queue_depth = _at_least(1, queue_depth, "queue_depth")
        self._single_submit = bool(single_submit)
        self._overlap_events = bool(overlap_events)
        # DeepSpeed's XPU accelerator passes 0, for a handle that only allocates.
        self._parallelism = _at_least(0, intra_op_parallelism, "intra_op_parallelism")
        self._engine = Engine(**self._engine_knobs())
        self._queue = Queue(self._engine)

    def _engine_knobs(self) -> dict[str, Any]:
        """The handle's settings can raise the default engine's, and never slow it down."""
        default = default_engine()
        block_size = min(-(-self._block_size // PAGE) * PAGE, 1 << 30)
        threads = min(self._parallelism, 256, default.staging_bytes // PAGE)
        return {
            "backend": default.backend,
            "block_size": max(default.block_size, block_size),
            "queue_depth": max(default.queue_depth, min(self._queue_depth, 4096)),
            "threads": max(default.threads, threads),
            "staging_bytes": default.staging_bytes,
            # Also past what is cached, or ds_io would measure memory and not the drive.
            "direct": default.direct is not False,
            "gds": default.gds,
            "single_submit": default.single_submit,
            "overlap_events": default.overlap_events,
        }

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    def get_alignment(self) -> int:
        """What DeepNVMe would need. Callers size their buffers by it; we need none."""
        return _SECTOR * self._parallelism

    def read(self, buffer: Tensor, filename: AnyPath, validate: bool, file_offset: int = 0) -> int:
        """Blocks, and leaves earlier operations for `wait` to count. Returns 0."""
        queue = self._queue
        with queue.lock:
            queue.complete(queue.read(buffer, filename, file_offset, validate))
        return 0

    def write(self, buffer: Tensor, filename: AnyPath, validate: bool, file_offset: int = 0) -> int:
        """Blocks, and leaves earlier operations for `wait` to count. Returns 0."""
        queue = self._queue
        with queue.lock:
            queue.complete(queue.write(buffer, filename, file_offset, validate, in_place=True))
        return 0

    def pread(
        self,
        buffer: Tensor,
        filename: AnyPath,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        """As `async_pread` if the fourth argument, `async`, is true; else as `sync_pread`."""
        return self._read(buffer, filename, file_offset, validate, _is_async(async_, keywords))

    def pwrite(
        self,
        buffer: Tensor,
        filename: AnyPath,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        """As `async_pwrite` if the fourth argument, `async`, is true; else as `sync_pwrite`."""
        return self._write(buffer, filename, file_offset, validate, _is_async(async_, keywords))

    def sync_pread(self, buffer: Tensor, filename: AnyPath, file_offset: int = 0) -> int:
        """`async_pread`, then `wait`."""
        return self._read(buffer, filename, file_offset, False, False)

    def sync_pwrite(self, buffer: Tensor, filename: AnyPath, file_offset: int = 0) -> int:
        """`async_pwrite`, then `wait`."""
        return self._write(buffer, filename, file_offset, False, False)

    def async_pread(self, buffer: Tensor, filename: AnyPath, file_offset: int = 0) -> int:
        """Start filling the buffer, which is complete after `wait`. Returns 0."""
        return self._read(buffer, filename, file_offset, False, True)

    def async_pwrite(
        self,
        buffer: Tensor,
        filename: AnyPath | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        """Start writing to a path, or to a descriptor that stays the caller's. Returns 0.

        A pinned buffer is in use until `wait`. Any other may be changed at once.
        """
        file = fd if filename is None else filename
        if file is None or (filename is not None and fd is not None):
            raise TypeError("async_pwrite() takes either a filename or an fd")
        return self._write(buffer, file, file_offset, False, True)

    def wait(self) -> int:
        """Finish every operation, then raise the first failure or return how many there were."""
        with self._queue.lock:
            return self._queue.wait()

    def new_cpu_locked_tensor(self, num_elem: int, example_tenosr: Tensor) -> Tensor:
        return _pin_memory.new_locked(num_elem, example_tenosr)

    def free_cpu_locked_tensor(self, tensor: Tensor) -> bool:
        return _pin_memory.free_locked(require_tensor(tensor).data_ptr())

    def is_pinned(self, buffer: Tensor) -> bool:
        return _pin_memory.is_pinned(buffer)

    def _read(
        self, buffer: Tensor, path: AnyPath, offset: int, validate: bool, is_async: bool
    ) -> int:
        queue = self._queue
        with queue.lock:
            queue.read_soon(buffer, path, offset, validate)
            queue.unreported += 1
            return 0 if is_async else queue.wait()

    def _write(
        self, buffer: Tensor, file: AnyPath | int, offset: int, validate: bool, is_async: bool
    ) -> int:
        in_place = not is_async or self._stays_until_wait(buffer)
        queue = self._queue
        with queue.lock:
            queue.write(buffer, file, offset, validate, in_place=in_place)
            queue.unreported += 1
            return 0 if is_async else queue.wait()

    def _stays_until_wait(self, source: Tensor) -> bool:
        """Whether callers know to leave this source alone until `wait`."""
        return _pin_memory.is_pinned(source)


def aio_read(
    buffer: Tensor,
    filename: AnyPath,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.read(buffer, filename, validate)


def aio_write(
    buffer: Tensor,
    filename: AnyPath,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.write(buffer, filename, validate)


def deepspeed_memcpy(dest: Tensor, src: Tensor) -> int:
    """Fill `dest` with the first bytes of `src`."""
    source, size = flat_bytes(src), require_tensor(dest).nbytes
    if source.numel() < size:
        raise ValueError(f"dest has {size} bytes, but src has only {source.numel()}")
    source = source[:size]
    if source.storage_offset() % dest.element_size():
        source = source.clone()
    dest.data.copy_(source.view(dest.dtype).view(dest.shape))
    return 0


def has_fast_crc32() -> bool:
    """Whether the next two can be called. Ours run on any processor."""
    return True


def crc32(data: Tensor, crc: int = 0) -> int:
    return _crc32(flat_bytes(data).numpy().data, crc)


def copy_crc32(dst: Tensor, src: Tensor, crc: int = 0, nt: bool = False) -> int:
    """Copy, and give the checksum of what arrived. `nt`, a hint about caches, is ignored."""
    if require_tensor(dst).nbytes != require_tensor(src).nbytes:
        raise ValueError(f"dst has {dst.nbytes} bytes, but src has {src.nbytes}")
    deepspeed_memcpy(dst, src)
    return crc32(dst, crc)


def _at_least(least: int, value: int, name: str) -> int:
    number = int(operator.index(value))
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _is_async(positional: bool | None, keywords: dict[str, bool]) -> bool:
    """DeepNVMe calls this argument `async`, which no Python function can."""
    value = keywords.pop("async", None) if positional is None else positional
    if keywords:
        raise TypeError(f"unexpected or repeated argument {next(iter(keywords))!r}")
    if value is None:
        raise TypeError("missing required argument 'async'")
    return bool(value)
