"""What a model on a GPU adds: spare host memory as a tier, and the order of streams."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .limits import spare_host_memory
from .resident import Resident


def _pinned_bytes(nbytes: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class Gpu:
    """The engine's reads follow the current stream by themselves, and end before they are used."""

    def __init__(self, device: torch.device, dense_bytes: int) -> None:
        self._device = device
        # Half, since torch rounds pinned memory up to a power of two.
        self.host = Resident(spare_host_memory() // 2, dense_bytes, _pinned_bytes)
        self._uploads: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._last_stream: Any = torch.cuda.current_stream(device)

    def follow_last_user(self) -> None:
        """Kernels on another stream may still be reading the memory that is about to be reused."""
        current = torch.cuda.current_stream(self._device)
        if current.cuda_stream != self._last_stream.cuda_stream:
            self._last_stream.synchronize()
            self._last_stream = current

    def upload(self, target: Tensor, values: Tensor) -> Any:
        """After the kernels so far, and beside later ones. Gives the event that follows it."""
        self._uploads.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._uploads):
            target.copy_(values, non_blocking=True)
        target.record_stream(self._uploads)  # The model may be deleted meanwhile.
        return self._uploads.record_event()

    def wait_for(self, event: Any) -> None:
        """Later kernels do, and the caller does not."""
        torch.cuda.current_stream(self._device).wait_event(event)

    def wait_for_kernels(self) -> None:
        """Before another thread, which has a stream of its own, changes what they read."""
        self._last_stream.synchronize()

    def finish(self) -> None:
        """Before memory is freed, or reused with no event to go by."""
        self._uploads.synchronize()
