"""One handle's operations: run together, with the effect of running one after another."""

import operator
import os
import threading
import weakref

from torch import Tensor

from .._native import SMALLEST_ZERO_COPY, Engine
from .._torch_memory import copy_to_host, engine_reaches, use_torch
from .._types import AnyPath
from ._files import OpenFile, OpenFiles
from ._ranges import Ranges, address_range
from ._utils import require_tensor

use_torch()

_LONG_RUN = 64


class Queue:
    """Hold `lock` around every call."""

    def __init__(self, engine: Engine) -> None:
        self.lock = threading.RLock()
        self.unreported = 0  # Operations that the next wait() will count.
        self._files = OpenFiles(engine)
        self._destinations = Ranges()
        self._sources = Ranges()
        self._room_for_copies = engine.staging_bytes
        self._copied_bytes = 0
        self._owner = os.getpid()
        _queues.add(self)

    def __del__(self) -> None:
        # A forked child leaves its parent's work to the parent.
        if self._owner == os.getpid():
            self.wait()

    def read(self, tensor: Tensor, path: AnyPath, offset: int, validate: bool) -> OpenFile:
        """Start a read. Its request is the last of the file that is returned."""
        target = self._destination(tensor)
        opened = self._files.by_path(path, False)
        self._files.start_held_reads()
        try:
            request = opened.file.read(target, offset, validate=validate)
        except Exception:
            self._files.close_idle()
            raise
        opened.requests.append(request)
        return opened

    def read_soon(self, tensor: Tensor, path: AnyPath, offset: int, validate: bool) -> None:
        """As `read`, but deep in a run of small reads, start it along with later ones."""
        if (
            self.unreported >= _LONG_RUN
            and not validate
            and require_tensor(tensor).is_cpu
            and tensor.nbytes <= SMALLEST_ZERO_COPY
        ):
            target = self._destination(tensor)
            self._files.hold_read(self._files.for_small_read(path), target, offset)
        else:
            self.read(tensor, path, offset, validate)

    def _destination(self, tensor: Tensor) -> Tensor:
        begin, end = address_range(require_tensor(tensor))
        if self._destinations.overlaps(begin, end) or self._sources.overlaps(begin, end):
            self._settle()
        self._destinations.add(begin, end)
        # Through .data, autograd does not take every view of a shared pool to have changed.
        return tensor.data

    def write(
        self, tensor: Tensor, file: AnyPath | int, offset: int, validate: bool, *, in_place: bool
    ) -> OpenFile:
        """Start a write, like a read. Unless `in_place`, the tensor is free to change at once."""
        begin, end = address_range(require_tensor(tensor))
        if operator.index(offset) < 0:
            raise ValueError(f"file_offset must not be negative, and is {offset}")
        size = tensor.nbytes
        # The extension would make this copy too, but here it counts against the room.
        must_copy = not engine_reaches(tensor.device)
        copies = must_copy or (not in_place and size <= self._room_for_copies)
        if self._destinations.overlaps(begin, end) or (
            copies and self._copied_bytes + size > self._room_for_copies
        ):
            self._settle()
        source = copy_to_host(tensor) if copies else tensor

        files = self._files
        files.start_held_reads()
        opened = files.by_descriptor(file) if isinstance(file, int) else files.by_path(file, True)
        try:
            request = opened.file.write(source, offset, validate=validate)
        except Exception:
            files.close_idle()
            raise
        opened.requests.append(request)
        if copies:
            self._copied_bytes += size
        elif in_place:
            self._sources.add(begin, end)
        else:
            # Writing a large tensor takes little longer than copying it, and no memory.
            self.complete(opened)
        return opened

    def complete(self, opened: OpenFile) -> None:
        """Finish the operation that was just started, and raise its failure, but no other's."""
        request = opened.requests[-1]
        try:
            request.wait()
        finally:
            request.cancel()  # After Ctrl-C, the caller must get its memory back.
            opened.requests.pop()
            self._files.close_idle()

    def wait(self) -> int:
        """Finish everything. Raises the first failure since the last wait, or gives the count."""
        self._settle()
        count, self.unreported = self.unreported, 0
        self._files.raise_failure()
        return count

    def _settle(self) -> None:
        self._files.finish_all()
        self._destinations.clear()
        self._sources.clear()
        self._copied_bytes = 0


_queues: weakref.WeakSet[Queue] = weakref.WeakSet()


def _replace_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for queue in _queues:
        queue.lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_locks)
