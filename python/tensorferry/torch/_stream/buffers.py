"""One piece of memory that parts are read into, again and again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._io.window import Window
from .gpu import Gpu
from .handover import Handover
from .transfer import new_bytes
from .weights import Part


class Lease:
    """A part's place in the buffers."""

    values: Tensor  # Its bytes, once the window is drained.

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.window = Window(counted=False)
        self.upload: Any = None  # The event that follows it, if it comes from host memory.
        self.handover: Handover | None = None  # If it comes from a job instead.
        self.is_wanted = True  # Otherwise it stays only until its room is needed.
        self.was_used = False


class Buffers:
    def __init__(
        self, size: int, device: torch.device, gpu: Gpu | None, wasted: Callable[[Part], object]
    ) -> None:
        """`wasted` is told of each part that was read for nothing."""
        self.size, self._device, self._gpu, self._wasted = size, device, gpu, wasted
        self.leases: dict[Part, Lease] = {}  # The oldest first.
        self.bytes_read = 0
        self._memory: Tensor | None = None
        self._too_late: dict[Part, Lease] = {}  # For a handover. They are read after the job.

    def want(self, part: Part, handover: Handover | None = None) -> bool:
        """Have it on its way, if there is room without giving up another that is wanted.

        With a handover, wait for the weight's stage before waiting for the part.
        """
        if lease := self.leases.get(part):
            lease.is_wanted = True
            return True
        transfer = part.transfer
        start = self._room_for(transfer.size, transfer.alignment)
        if start is None:
            return False
        end = start + transfer.size
        for other, lease in list(self.leases.items()):
            if lease.start < end and start < lease.end:
                self.drop(other)
        if self._memory is None:
            self._memory = new_bytes(self.size, self._device)
        lease = self.leases[part] = Lease(start, end)
        if self._gpu and part in self._gpu.host.values:
            lease.values = self._memory[start : start + part.nbytes]
            lease.upload = self._gpu.upload(lease.values, self._gpu.host.values[part])
        elif handover:
            lease.values, lease.handover = transfer.place_in(self._memory[start:end]), handover
            if not handover.ask(part, lease.values):
                self._too_late[part] = lease
        else:
            self._start_reading(part, lease)
        return True

    def _start_reading(self, part: Part, lease: Lease) -> None:
        assert self._memory is not None
        lease.values = part.transfer.start(self._memory[lease.start : lease.end], lease.window)
        self.bytes_read += part.transfer.bytes_to_read

    def _room_for(self, size: int, alignment: int) -> int | None:
        """Where it overwrites no wanted lease and, if it can be helped, none that is unused."""
        leases = self.leases.values()
        for kept in (
            [lease for lease in leases if lease.is_wanted or not lease.was_used],
            [lease for lease in leases if lease.is_wanted],
        ):
            start = 0
            for begin, end in sorted((lease.start, lease.end) for lease in kept):
                if start + size <= begin:
                    return start
                start = end + -end % alignment
            if start + size <= self.size:
                return start
        return None

    def wait_for(self, part: Part) -> Tensor:
        for late, lease in list(self._too_late.items()):
            if lease.is_wanted and not late.weight.unfinished_stage():
                self._start_reading(late, self._too_late.pop(late))
        lease = self.leases[part]
        lease.window.drain()
        if self._gpu and lease.upload:
            self._gpu.wait_for(lease.upload)
        lease.was_used = True
        return lease.values

    def want_none(self) -> None:
        for lease in self.leases.values():
            lease.is_wanted = False

    def drop(self, part: Part) -> None:
        if lease := self.leases.get(part):
            self._cancel(part, lease)
            if self._gpu and lease.upload:
                self._gpu.wait_for(lease.upload)
            del self.leases[part]
            if not lease.was_used:
                self._wasted(part)

    def _cancel(self, part: Part, lease: Lease) -> None:
        lease.window.cancel()
        if lease.handover:
            lease.handover.withdraw(part)
            self._too_late.pop(part, None)

    def clear(self) -> None:
        for part, lease in reversed(self.leases.items()):
            self._cancel(part, lease)
        if self._gpu:
            self._gpu.finish()
        self.leases.clear()

    def resize(self, size: int) -> None:
        self.clear()
        self._memory = None
        self.size = size
