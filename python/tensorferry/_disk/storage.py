"""A run of bytes on disk, and what every place that can hold one offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._io.window import Window
from .._native import Guard, empty
from .access import Access, Integrity, Stage

# A span starts at a multiple of this, and ends at one or at its storage's end.
UNIT = 4


class Span(NamedTuple):
    """Memory for a storage's bytes from `offset` on."""

    storage: DiskStorage
    offset: int
    memory: Tensor  # Contiguous uint8.


class Scratch(Protocol):
    """Where results go, and how much memory operations may take."""

    memory_limit: int
    folders: list[str]

    def allocate(self, nbytes: int) -> DiskStorage: ...
    def warn_if_over_limit(self, nbytes: int, action: str) -> None: ...


class Backing(ABC):
    """Holds storages that are locked together, and that a failed change spoils together."""

    is_for_one_storage = False

    def __init__(self, scratch: Scratch, subject: str, remedy: str) -> None:
        self.scratch = scratch
        self.access = Access(subject)
        self.integrity = Integrity(subject, remedy)

    @abstractmethod
    def read(self, spans: Sequence[Span], window: Window) -> None:
        """The spans are filled once the window is drained, with the bytes that they have now."""

    @abstractmethod
    def write(self, spans: Sequence[Span]) -> None:
        """Returns, or raises, with no transfer left running. The spans don't overlap."""

    def start_writing(self, spans: Sequence[Span], window: Window) -> None:
        """As write(), but the spans' memory may be in use until the window is drained."""
        self.write(spans)

    def allow_unlocked_reads(self) -> bool:
        """Whether a job may read it from now until it next changes."""
        return False

    def can_lend(self, storage: DiskStorage) -> bool:
        return False

    def lend(self, storage: DiskStorage, stage: Stage) -> DiskStorage:
        """A stand-in, through which a job rewrites all of it in order. Its readers wait."""
        raise NotImplementedError

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on one of its DiskTensors in a way of its own, or give NotImplemented."""
        return NotImplemented

    def check_move(self, device: torch.device) -> None:  # noqa: B027
        """Raise if one of its DiskTensors may not be given a value on this other device."""

    def share(self, storage: DiskStorage) -> DiskStorage | None:
        """A copy for which no bytes move until one of the two changes, if it can make one."""
        return None

    def note_copy(self, copy: Tensor) -> None:  # noqa: B027
        """Told of the deep copy of a parameter, which has none of the original's hooks."""

    def release(self, key: Any, nbytes: int) -> None:  # noqa: B027
        """Told of a storage that has gone. It may be called at any moment, on any thread."""


class QueuingBacking(Backing):
    """One whose writes can be left running."""

    @abstractmethod
    def start_writing(self, spans: Sequence[Span], window: Window) -> None: ...

    def write(self, spans: Sequence[Span]) -> None:
        with Window(counted=False) as window:
            self.start_writing(spans, window)
            window.drain()


class DiskStorage:
    """What a torch storage is to a tensor. Only its backing knows what `key` means."""

    __slots__ = ("__weakref__", "backing", "key", "nbytes")

    def __init__(self, backing: Backing, key: Any, nbytes: int) -> None:
        self.backing, self.key, self.nbytes = backing, key, nbytes

    def swap_with(self, other: DiskStorage) -> None:
        """Exchange places on disk with a storage of the same size."""
        self.backing, self.key, other.backing, other.key = (
            other.backing,
            other.key,
            self.backing,
            self.key,
        )

    def __del__(self) -> None:
        if hasattr(self, "nbytes"):  # Ctrl-C may have ended __init__.
            self.backing.release(self.key, self.nbytes)


def _by_backing(spans: Iterable[Span]) -> dict[Backing, list[Span]]:
    groups = defaultdict(list)
    for span in spans:
        groups[span.storage.backing].append(span)
    return groups


def read_spans(spans: Iterable[Span], window: Window | None = None) -> None:
    """With a window, they are filled only once that is drained."""
    with Window(counted=False) as own:
        for backing, group in _by_backing(spans).items():
            backing.read(group, own if window is None else window)
        own.drain()


def write_spans(spans: Iterable[Span], window: Window | None = None) -> None:
    """With a window, they are written only once that is drained."""
    for backing, group in _by_backing(spans).items():
        backing.write(group) if window is None else backing.start_writing(group, window)


def locked(read: Iterable[DiskStorage], changed: Iterable[DiskStorage] = ()) -> Guard:
    """Lock the backings, always in one order. Follow it with check_sound()."""
    changes = {each.backing: False for each in read} | {each.backing: True for each in changed}
    backings = sorted(changes, key=id)
    return Guard(*(step for b in backings for step in b.access.steps(changing=changes[b])))


def check_sound(storages: Iterable[DiskStorage]) -> None:
    for backing in {each.backing for each in storages}:
        backing.integrity.check()


def editing(storages: Iterable[DiskStorage]) -> ExitStack:
    """Around writes, which spoil the storages unless they all finish."""
    stack = ExitStack()
    for backing in {each.backing for each in storages}:
        stack.enter_context(backing.integrity.changing("an edit"))
    return stack


def host_bytes(nbytes: int) -> Tensor:
    """Memory that starts on a page, so that transfers need no copy."""
    return torch.frombuffer(empty(max(nbytes, 1)), dtype=torch.uint8)[:nbytes]
