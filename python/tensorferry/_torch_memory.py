"""Where a torch tensor's values lie. Call `use_torch` before anything else.

The package imports this at once, and it does not import torch until then. If the extension imported
it on meeting its first tensor, a signal handler's save could find it half imported.
"""

from __future__ import annotations

import _thread

from ._native import Guard, check_source, empty

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the package.
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    import torch
    from torch import Tensor

# The item size, the shape, the strides in bytes and the sign bytes, as in ferry_layout.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], int]

_plain_types: tuple[type, ...] = ()


def use_torch() -> None:
    global torch, _plain_types
    import torch

    _plain_types = (torch.Tensor, torch.nn.Parameter)


def engine_reaches(device: torch.device) -> bool:
    """Whether the engine moves this device's memory itself. torch calls ROCm "cuda" too."""
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def is_on_disk(source: object) -> bool:
    """Whether it is a DiskTensor, whose module needs torch."""
    return hasattr(type(source), "_read_pieces")


def refuse_bad_source(source: Any) -> None:
    """Raise what writing it would, before a save in place has emptied the old file."""
    is_copied = type(source) in _plain_types and not (
        source.is_meta or engine_reaches(source.device)
    )
    if not (is_copied or is_on_disk(source)):
        check_source(source)


def refuse_bad_tensor(tensor: Tensor) -> None:
    """Likewise, and quickly enough for each of a checkpoint's dense tensors."""
    if type(tensor) not in _plain_types or tensor.untyped_storage().nbytes() < tensor.nbytes:
        refuse_bad_source(tensor)


def pieces_of(source: Any) -> Iterable[Any]:
    """A source's bytes in order. Finish with each piece before taking the next."""
    pieces: Iterable[Any] = source._read_pieces() if is_on_disk(source) else [source]
    return pieces


def copy_to_host(tensor: Tensor) -> Tensor:
    """A contiguous copy that can be written without staging."""
    if not tensor.nbytes:
        return tensor.new_empty(tensor.shape, device="cpu")
    room = torch.frombuffer(empty(tensor.nbytes), dtype=tensor.dtype)
    return room.view(tensor.shape).copy_(tensor.detach())


class HostBounce:
    """Host memory that is read into in place of a tensor that the engine doesn't reach."""

    def __init__(self, target: Tensor) -> None:
        self.host = torch.empty(target.shape, dtype=target.dtype, device="cpu")
        self._target: Tensor | None = target.detach()
        self._lock = _thread.RLock()  # Whoever comes second must wait for the copy.

    def deliver(self) -> None:
        with Guard((self._lock.acquire, self._lock.release)):
            if self._target is not None:
                self._target.copy_(self.host)
                self._target, self.host = None, self.host.new_empty(0)


def locate(tensor: Tensor, writable: bool) -> tuple[object, int, int, Layout | None, int | None]:
    """Give a storage or HostBounce to keep, the first item's address, size, layout and stream.

    The layout is None for one plain run of bytes, and the stream for host memory.
    This runs once for each tensor of a batch.
    """
    stream = None
    if (
        type(tensor) not in _plain_types
        or not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
    ):
        if not (on_disk := is_on_disk(tensor)):
            _refuse_unless_dense(tensor)
        elif not writable:
            return locate(tensor._read_whole("a transfer"), False)  # type: ignore[attr-defined]
        if on_disk or not engine_reaches(tensor.device):
            if writable:
                bounce = HostBounce(tensor)
                return bounce, bounce.host.data_ptr(), tensor.nbytes, None, None
            tensor = copy_to_host(tensor)
        elif tensor.is_cuda:
            stream = torch.cuda.current_stream(tensor.device).cuda_stream

    storage = tensor.untyped_storage()
    address = tensor.data_ptr()
    size = extent = tensor.nbytes
    layout = None
    if size:
        if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
            item_size, shape = tensor.element_size(), tuple(tensor.shape)
            strides = tuple(stride * item_size for stride in tensor.stride())
            layout = (item_size, shape, strides, _sign_bytes(tensor))
            extent = item_size + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        # Sharded training frees a parameter by resizing its storage to nothing.
        start = storage.data_ptr()
        if not start or address + extent > start + storage.nbytes():
            raise ValueError("the tensor's storage has been freed, or is too small for its shape")
    if writable:
        torch.autograd.graph.increment_version(tensor)
    return storage, address, size, layout, stream


def _refuse_unless_dense(tensor: Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
    elif tensor.is_meta:
        kind = "meta"
    elif tensor.is_nested:
        kind = "nested"
    elif tensor.layout is not torch.strided:
        kind = str(tensor.layout)
    elif tensor.is_quantized:
        kind = "quantized"
    else:
        return
    raise TypeError(f"expected a dense tensor with data, not a {kind} tensor")


def _sign_bytes(tensor: Tensor) -> int:
    """Which of an item's bytes hold a sign that is stored flipped."""
    last_byte = 1 << (tensor.element_size() - 1)
    if tensor.is_complex():
        real_sign = last_byte >> (tensor.element_size() // 2)
        negated = real_sign | last_byte if tensor.is_neg() else 0
        return negated ^ last_byte if tensor.is_conj() else negated
    if not tensor.is_neg():
        return 0
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"call resolve_neg() on a lazily negated {tensor.dtype} tensor first")
    return last_byte
