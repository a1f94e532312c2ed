"""Snapshots that are copied only if they are changed, or outlive the block that asked for them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context

import torch

from .._io.window import Window
from .access import Access
from .storage import Backing, DiskStorage, Scratch, Span, locked, read_spans, write_spans
from .view import View, move_to_scratch


class _Loans(Backing):
    """A storage's key is the storage that has its bytes, which `lender` keeps from changing."""

    def __init__(self, lender: Access, scratch: Scratch) -> None:
        super().__init__(scratch, "this snapshot", "take another")
        self.lender = lender
        self.storages: weakref.WeakSet[DiskStorage] = weakref.WeakSet()

    def read(self, spans: Sequence[Span], window: Window) -> None:
        read_spans([span._replace(storage=span.storage.key) for span in spans], window)

    def write(self, spans: Sequence[Span]) -> None:
        move_to_scratch(list({span.storage for span in spans}))
        write_spans(spans)


_loans: ContextVar[_Loans | None] = ContextVar("tensorferry_loans", default=None)


def while_lending(lender: Access, scratch: Scratch, work: Callable[[], object]) -> None:
    """During `work`, on this thread, `borrow` lends the storages that `lender` locks."""
    loans, context = _Loans(lender, scratch), copy_context()
    context.run(_loans.set, loans)
    with lender.reading():
        try:
            context.run(work)
            with locked([], kept := [each for each in loans.storages if each.backing is loans]):
                move_to_scratch(kept)
        finally:  # After a failure, the traceback holds them all, and nobody wants a copy.
            loans.integrity.spoil("the save that it was taken for has failed")


def borrow(views: Sequence[View]) -> list[View] | None:
    """Each on the CPU, with a storage of its own. None unless all of them can be lent."""
    loans = _loans.get()
    if not (loans and loans.integrity.is_sound):
        return None
    if not all(view.storage.backing.access is loans.lender and view.is_whole() for view in views):
        return None
    cpu = torch.device("cpu")
    lent = [View(DiskStorage(loans, v.storage, v.storage.nbytes), v.meta, cpu) for v in views]
    loans.storages.update(view.storage for view in lent)
    return lent
