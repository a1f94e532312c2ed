"""Saving from a snapshot, while the caller carries on."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._disk.tensor import DiskTensor, copy_on_disk, is_read_only, to_stream
from .._formats.zip.writer import LARGE
from .._io.memory import PAGE
from .._io.progress import reporting
from .._native import Buffer, allocate_arena, copy_many, open_replacement
from .._torch_memory import locate
from .._types import AnyPath, Progress
from ._background import queue
from ._safetensors.saving import checked_spec
from ._safetensors.saving import write_file as save_file
from ._zip.saving import pickle_apart, tensor_of, write_checkpoint

_ALIGNMENT = 64
_MOST_LINKS = 40
_COPIED_AT_ONCE = 1 << 30  # Ctrl-C is heard in between.
# Memory from earlier snapshots. Fresh pages would cost several times the copy itself.
_idle: list[Buffer] = []


class _Copy(NamedTuple):
    """A tensor's place in a snapshot."""

    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def tensor_in(self, memory: Buffer) -> Tensor:
        if not (count := self.shape.numel()):
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        flat = torch.frombuffer(memory, dtype=self.dtype, count=count, offset=self.offset)
        return flat.view(self.shape)


def async_save(
    obj: object,
    path: AnyPath,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    metadata: Mapping[str, str] | None = None,
    atomic: bool | None = None,
    progress: Progress = None,
) -> Future[None]:
    """Copy `obj`, and save the copy in the background, as safetensors if `path` ends that way.

    Saves to one path land in order. With two saves under way, this waits for one to end.
    A failure is logged at once to the logger "tensorferry", and raised by the future.
    The path and `atomic` are treated as `save` treats them, but a device or a pipe is refused.
    """
    if not (atomic is None or isinstance(atomic, bool)):
        raise TypeError(f"atomic must be None, True or False, not {type(atomic).__name__}")
    target = _follow_links(path)
    is_safetensors = os.fsdecode(path).endswith(".safetensors")
    if metadata is not None and not is_safetensors:
        raise ValueError("only a .safetensors file holds metadata")

    def snapshot() -> Callable[[], None]:
        if is_safetensors:
            sources, write = _as_safetensors(obj, target, metadata, atomic, progress)
        else:
            sources, write = _as_zip(obj, target, pickle_module, pickle_protocol, atomic, progress)
        on_disk = {at: each for at, each in enumerate(sources) if isinstance(each, DiskTensor)}
        changing = {at: each for at, each in on_disk.items() if not is_read_only(each)}
        saved: dict[int, Tensor] = {**on_disk}
        saved.update(zip(changing, copy_on_disk([*changing.values()]), strict=True))
        in_memory = {at: each for at, each in enumerate(sources) if at not in on_disk}
        memory, copies = _snapshot([*in_memory.values()])
        places = dict(zip(in_memory, copies, strict=True))

        def write_and_release() -> None:
            try:
                saved.update((at, copy.tensor_in(memory)) for at, copy in places.items())
                write([saved[at] for at in sorted(saved)])
            finally:
                saved.clear()
                _release(memory)

        return write_and_release

    future = queue.submit(target, snapshot)
    if target.startswith("/proc/"):
        future.exception()  # Later, the descriptor's number may be another file's.
    return future


def _follow_links(path: AnyPath) -> str:
    """Now, since a link may be moved on while the save runs. One of /proc's has to stay."""
    target = queue.canonical(path)
    for _ in range(_MOST_LINKS):
        if target.startswith("/proc/") or not os.path.islink(target):
            break
        try:
            os.stat(target)
        except FileNotFoundError:
            pass
        except OSError:
            break  # A loop, or a link that the kernel forbids following. The save reports it.
        target = queue.canonical(os.path.join(os.path.dirname(target), os.readlink(target)))
    return target


_Plan = tuple[list[Tensor], Callable[[list[Tensor]], None]]


def _as_zip(
    obj: object, path: str, module: Any, protocol: int, atomic: bool | None, progress: Progress
) -> _Plan:
    pickled, storages = pickle_apart(obj, module, protocol)

    def write(copies: list[Tensor]) -> None:
        with reporting(progress), open_replacement(path, atomic=atomic, follow=True) as file:
            write_checkpoint(file, pickled, copies)

    return [to_stream(tensor_of(storage)) for storage in storages], write


def _as_safetensors(
    obj: object,
    path: str,
    metadata: Mapping[str, str] | None,
    atomic: bool | None,
    progress: Progress,
) -> _Plan:
    if not isinstance(obj, Mapping):
        raise TypeError(f"a safetensors file holds a dict of tensors, not a {type(obj).__name__}")
    for name, value in obj.items():
        checked_spec(name, value)
        if value.is_cpu and not isinstance(value, DiskTensor):
            locate(value, False)  # Refuses what has no plain bytes to copy.
    names, kept = list(obj), None if metadata is None else dict(metadata)

    def write(copies: list[Tensor]) -> None:
        tensors = dict(zip(names, copies, strict=True))
        save_file(tensors, path, kept, atomic=atomic, follow=True, progress=progress)

    return [tensor.detach() for tensor in obj.values()], write


def _snapshot(sources: Sequence[Tensor]) -> tuple[Buffer, list[_Copy]]:
    """Large copies start on a page, as their records will, so they need no staging."""
    copies, end = [], 0
    for source in sources:
        size = source.nbytes
        end += -end % (PAGE if size >= LARGE else _ALIGNMENT)
        copies.append(_Copy(end, source.dtype, source.shape))
        end += size
    memory = _acquire(end)
    view, pairs, copied = memoryview(memory), [], 0
    for source, copy in zip(sources, copies, strict=True):
        if source.is_cpu and source.is_contiguous() and not (source.is_conj() or source.is_neg()):
            pairs.append((view[copy.offset : copy.offset + source.nbytes], source))
        else:
            copy.tensor_in(memory).copy_(source)
        if copy.offset - copied >= _COPIED_AT_ONCE:
            copy_many(pairs)
            pairs, copied = [], copy.offset
    copy_many(pairs)
    return memory, copies


def _acquire(size: int) -> Buffer:
    """The tightest idle memory that fits, or new memory in place of the smallest."""
    candidates = []
    with contextlib.suppress(IndexError):
        while True:  # Popping needs no lock for a fork to strand.
            candidates.append(_idle.pop())
    candidates.sort(key=len)
    memory = next((each for each in candidates if len(each) >= size), None)
    _idle.extend([each for each in candidates if each is not memory] if memory else candidates[1:])
    del candidates
    return allocate_arena([max(size, PAGE)])[0] if memory is None else memory


def _release(memory: Buffer) -> None:
    """Keep the pages, but let the kernel take them if it runs short."""
    memory._offer_pages()
    _idle.append(memory)
