"""A tensor's share of a storage, and moving its values in bounded memory.

Nothing here locks: that is the caller's job.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.tensors import with_lazy_signs
from .._io.strides import Index, cut, dense_strides, spanned_items
from .._io.window import Window
from .storage import UNIT, DiskStorage, Span, host_bytes, read_spans, write_spans

# The most of one tensor that an operation holds at once.
PIECE_BYTES = 8 << 20
_LARGEST_BATCH = 64 << 20
_WIDEST_ITEM = 16


@dataclass(slots=True, eq=False)
class View:
    storage: DiskStorage
    meta: Tensor  # A meta tensor with the dtype, shape, strides and offset. It never changes.
    device: torch.device  # Where its values go when they are read.

    @staticmethod
    def over(
        storage: DiskStorage,
        dtype: torch.dtype,
        shape: Sequence[int],
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> View:
        """Of all of a storage, in row-major order by default."""
        strides = dense_strides(shape) if strides is None else strides
        return View(
            storage, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        """DCP's default stager puts a subclass's attributes on an empty tensor, and saves that."""
        raise TypeError(
            "a DiskTensor can't be copied by its attributes, as torch.distributed.checkpoint's "
            "default stager does; give async_save storage_writer=tensorferry.dcp.Writer(path), "
            "and no async_stager"
        )

    def with_meta(self, meta: Tensor) -> View:
        return View(self.storage, meta, self.device)

    def __getitem__(self, index: Index) -> View:
        return self.with_meta(self.meta[index])

    def place(self) -> tuple[object, ...]:
        """Equal for views that are the same elements in the same order."""
        meta = self.meta
        layout = meta.dtype, meta.storage_offset(), meta.shape, meta.stride()
        return self.storage, *layout, meta.is_conj(), meta.is_neg()

    def is_whole(self) -> bool:
        """Whether its values are the storage's bytes, each once."""
        meta = self.meta
        return meta.nbytes == self.storage.nbytes and is_dense(meta) and not _has_signs(meta)

    def byte_range(self) -> tuple[int, int]:
        meta = self.meta
        start = int(meta.storage_offset()) * meta.itemsize
        return start, start + spanned_items(meta.shape, meta.stride()) * meta.itemsize


Operand = View | Tensor


def meta_of(operand: Operand) -> Tensor:
    return operand.meta if isinstance(operand, View) else operand


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost to the innermost."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in whatever order of the dimensions."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def strides_like(tensor: Tensor) -> Sequence[int]:
    """Those of a clone."""
    if is_dense(tensor):
        return tensor.stride()
    return dense_strides(tensor.shape, memory_order(tensor) if all(tensor.stride()) else None)


def bytes_of(tensor: Tensor) -> Tensor:
    """A dense tensor's memory. Reading into it leaves the tensor's version as it is."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def tensor_in(memory: Tensor, like: Tensor) -> Tensor:
    """A tensor at the start of these bytes, with the dtype, shape and strides of `like`."""
    size = spanned_items(like.shape, like.stride()) * like.itemsize
    return memory[:size].view(like.dtype).as_strided(like.shape, like.stride())


def _has_signs(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def aligned(operands: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Operands of one shape with their dimensions in this order, and flat if they all can be."""
    metas = [meta_of(each).permute(list(order)) for each in operands]
    if all(meta.is_contiguous() for meta in metas):
        metas = [meta.view(-1) for meta in metas]
    pairs = zip(operands, metas, strict=True)
    return [each.with_meta(meta) if isinstance(each, View) else meta for each, meta in pairs]


def read(pairs: Iterable[tuple[View, Tensor]], window: Window | None = None) -> None:
    """Fill each plain tensor from a view of its shape. It may have any dtype, strides or device."""
    read_spans(_spans(pairs, writing=False), window)


def write(pairs: Iterable[tuple[View, Tensor]], window: Window | None = None) -> None:
    write_spans(_spans(pairs, writing=True), window)


def _spans(pairs: Iterable[tuple[View, Tensor]], *, writing: bool) -> list[Span]:
    """Of the pairs that are the same run of bytes. The others are moved at once."""
    spans = []
    for view, plain in pairs:
        start, end = view.byte_range()
        if start == end:
            continue
        if _are_alike(view.meta, plain) and _widened(view) == (start, end):
            spans.append(Span(view.storage, start, bytes_of(plain)))
        else:
            _transfer_through_buffer(view, plain, writing=writing)
    return spans


def _are_alike(meta: Tensor, plain: Tensor) -> bool:
    """Whether they are the same run of bytes."""
    return (
        plain.is_cpu
        and plain.dtype == meta.dtype
        and not (_has_signs(meta) or _has_signs(plain))
        and (
            (meta.is_contiguous() and plain.is_contiguous())
            or (meta.stride() == plain.stride() and is_dense(meta))
        )
    )


def _widened(view: View) -> tuple[int, int]:
    start, end = view.byte_range()
    return start - start % UNIT, min(end + -end % UNIT, view.storage.nbytes)


def _transfer_through_buffer(view: View, plain: Tensor, *, writing: bool) -> None:
    view, plain = aligned([view, plain], memory_order(view.meta))
    start, end = view.byte_range()
    buffer = host_bytes(min(end - start, PIECE_BYTES) + 2 * UNIT)
    for index in cut(view.meta.shape, PIECE_BYTES // view.meta.itemsize, view.meta.stride()):
        block = view[index]
        exact, (start, end) = block.byte_range(), _widened(block)
        span = Span(view.storage, start, buffer[: end - start])
        if not (writing and exact == (start, end) and is_dense(block.meta)):
            read_spans([span])
        values = with_lazy_signs(tensor_in(buffer[exact[0] - start :], block.meta), block.meta)
        if writing:
            once = _without_repeats(values)
            values[once].copy_(plain[index][once])
            write_spans([span])
        else:
            plain[index].copy_(values)


def _without_repeats(tensor: Tensor) -> Index:
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def load(views: Sequence[View], device: torch.device | None = None) -> list[Tensor]:
    """Plain tensors with these values. What was expanded is expanded again."""
    pairs = []
    for view in views:
        part = view[_without_repeats(view.meta)] if not all(view.meta.stride()) else view
        meta, where = part.meta, device or view.device
        strides = strides_like(meta)
        pairs.append(
            (part, torch.empty_strided(meta.shape, strides, dtype=meta.dtype, device=where))
        )
    read(pairs)
    return [
        plain if part is view else plain.expand(view.meta.shape)
        for view, (part, plain) in zip(views, pairs, strict=True)
    ]


Block = tuple[int, Index, Tensor]  # Which source, which part of it, and host memory for that.


def batches(
    sources: Sequence[Operand],
    memory_limit: int,
    dtypes: Sequence[torch.dtype] | None = None,
    *,
    behind: int = 0,
) -> Generator[list[Block], None, None]:
    """Each source's values in row-major order. While one batch is in use, the next is read.

    Finish with all but the last `behind` batches before taking the next, and close the result if
    it may be left unfinished.
    """
    dtypes = dtypes or [meta_of(source).dtype for source in sources]
    arrived: list[Block] = []
    with Window(counted=False) as window:
        for batch in _empty_batches([*map(meta_of, sources)], dtypes, memory_limit, 2 + behind):
            window.drain()
            pairs: list[tuple[Any, Tensor]] = [(sources[at][part], to) for at, part, to in batch]
            read((pair for pair in pairs if isinstance(pair[0], View)), window)
            for source, into in pairs:
                if isinstance(source, Tensor):
                    into.copy_(source.detach())
            if arrived:
                yield arrived
            arrived = batch
        window.drain()
    if arrived:
        yield arrived


def _empty_batches(
    likes: Sequence[Tensor], dtypes: Sequence[torch.dtype], memory_limit: int, count: int
) -> Iterator[list[Block]]:
    """They take turns in `count` buffers, each a small share of the limit."""
    most = max(min(memory_limit // 12, _LARGEST_BATCH) // PIECE_BYTES, 1) * PIECE_BYTES
    total = sum(t.numel() * d.itemsize + _WIDEST_ITEM for t, d in zip(likes, dtypes, strict=True))
    buffers = cycle(host_bytes(min(most, total)) for _ in range(count))
    batch: list[Block] = []
    free = next(buffers)
    for at, (like, dtype) in enumerate(zip(likes, dtypes, strict=True)):
        for index in cut(like.shape, most // dtype.itemsize):
            shape = like[index].shape
            size = shape.numel() * dtype.itemsize
            if size > len(free):
                yield batch
                batch, free = [], next(buffers)
            batch.append((at, index, free[:size].view(dtype).view(shape)))
            free = free[size + -size % _WIDEST_ITEM :]
    if batch:
        yield batch


def copy(pairs: Sequence[tuple[View, Operand]]) -> None:
    """Write each operand's values to a view that has its shape, and shares no bytes with it."""
    if not pairs:
        return
    both = [aligned(pair, memory_order(pair[0].meta)) for pair in pairs]
    targets, sources = [target for target, _ in both], [source for _, source in both]
    limit = targets[0].storage.backing.scratch.memory_limit
    with closing(batches(sources, limit, [target.meta.dtype for target in targets])) as remaining:
        for batch in remaining:
            write((targets[at][index], values) for at, index, values in batch)


def empty_like(view: View) -> View:
    """In the view's scratch space."""
    meta = view.meta
    storage = view.storage.backing.scratch.allocate(meta.nbytes)
    return View.over(storage, meta.dtype, meta.shape, view.device, strides_like(meta))


def copy_storages(storages: Sequence[DiskStorage]) -> list[DiskStorage]:
    """Each copy is in its original's scratch space."""
    cpu = torch.device("cpu")
    views = [View.over(each, torch.uint8, (each.nbytes,), cpu) for each in storages]
    copies = [empty_like(view) for view in views]
    copy(list(zip(copies, views, strict=True)))
    return [each.storage for each in copies]


def move_to_scratch(storages: Sequence[DiskStorage]) -> None:
    """Their tensors keep their values, and their old places are free to change."""
    for storage, moved in zip(storages, copy_storages(storages), strict=True):
        storage.swap_with(moved)
