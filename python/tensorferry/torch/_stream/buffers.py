"""One piece of memory that parts are read into, again and again."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._io.window import Window
from .transfer import new_bytes
from .weights import Part


class Lease:
    """A part's place in the buffers."""

    values: Tensor  # Its bytes, once the window is drained.

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.window = Window(counted=False)
        self.is_wanted = True  # Otherwise it stays only until its room is needed.
        self.was_used = False


class Buffers:
    def __init__(self, size: int, device: torch.device, wasted: Callable[[Part], object]) -> None:
        """`wasted` is told of each part that was read for nothing."""
        self.size, self._device, self._wasted = size, device, wasted
        self.leases: dict[Part, Lease] = {}  # The oldest first.
        self.bytes_read = 0
        self._memory: Tensor | None = None

    def want(self, part: Part) -> bool:
        """Have it on its way, if there is room without giving up another that is wanted."""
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
        lease.values = transfer.start(self._memory[start:end], lease.window)
        self.bytes_read += transfer.bytes_to_read
        return True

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
        lease = self.leases[part]
        lease.window.drain()
        lease.was_used = True
        return lease.values

    def want_none(self) -> None:
        for lease in self.leases.values():
            lease.is_wanted = False

    def drop(self, part: Part) -> None:
        if lease := self.leases.get(part):
            lease.window.cancel()
            del self.leases[part]
            if not lease.was_used:
                self._wasted(part)

    def clear(self) -> None:
        for lease in reversed(self.leases.values()):
            lease.window.cancel()
        self.leases.clear()

    def resize(self, size: int) -> None:
        self.clear()
        self._memory = None
        self.size = size
