"""The torch.Tensor subclass."""

from __future__ import annotations

import copy as copying
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.compiler import never_compiled_nor_importing
from .._compat.operators import decompose, split_foreach
from .._compat.tensors import NO_TORCH_FUNCTION, make_wrapper, refuse_address
from . import operations
from . import view as views
from .loans import borrow
from .mapped import LARGEST_IN_MEMORY, MappedCopy, ReadOnlyBacking, view_in_file
from .nested import leaves_of_kind, replaced
from .storage import Scratch, check_sound, locked
from .view import Operand, View

_DATA: Any = vars(Tensor.__mro__[1])["data"]
_MOST_PRINTED = 1000
_NO_MEMORY = (
    "a DiskTensor has no memory to point at or share. Copy its values with target.copy_(tensor), "
    "or save it with tensorferry.torch"
)


class DiskTensor(Tensor):
    """A tensor whose bytes are on disk. The optimizers and stream() make them.

    Any operation works: it is read, computed on and, if changed, written back, through views too.
    Elementwise operations, casts, whole-tensor reductions and saving go a piece at a time.
    """

    __module__ = "tensorferry.torch"
    __torch_function__ = NO_TORCH_FUNCTION
    _disk_view: View

    def __new__(cls, *args: object, **kwargs: object) -> DiskTensor:
        raise TypeError(
            "a DiskTensor can't be made directly; they come from optimizer.state and from stream()"
        )

    @classmethod
    @never_compiled_nor_importing
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(not issubclass(kind, DiskTensor) and _dispatches(kind) for kind in types):
            return NotImplemented  # Such as DTensor, which comes back with its shards.
        for split in (decompose, split_foreach):
            if (result := split(func, args, kwargs)) is not NotImplemented:
                return result

        tensors = {each._disk_view: each for each in leaves_of_kind((args, kwargs), DiskTensor)}
        for view in tensors:
            if (result := view.storage.backing.compute(func, args, kwargs)) is not NotImplemented:
                return result
        metas = [view.meta for view in tensors]
        result = operations.run(func, *replaced((args, kwargs), DiskTensor, view_of))
        for (view, tensor), meta in zip(tensors.items(), metas, strict=True):
            if view.meta is not meta:
                _DATA.__set__(tensor, wrap(view))
        return replaced(result, View, lambda view: tensors[view] if view in tensors else wrap(view))

    @property
    def data(self) -> Tensor:
        tensor: Tensor = _DATA.__get__(self)
        return tensor

    @data.setter
    @never_compiled_nor_importing
    def data(self, value: Tensor) -> None:
        """Memory can't be shared with a tensor on disk, so a plain tensor is copied."""
        if value.device != self.device:
            self._disk_view.storage.backing.check_move(value.device)
        if isinstance(value, DiskTensor):
            view = copying.copy(value._disk_view)
        else:
            storage = self._disk_view.storage.backing.scratch.allocate(value.nbytes)
            view = View.over(
                storage, value.dtype, value.shape, value.device, views.strides_like(value)
            )
            views.copy([(view, value)])
        _DATA.__set__(self, wrap(view))
        self._disk_view = view

    @never_compiled_nor_importing
    def _read_whole(self, action: str) -> Tensor:
        self._disk_view.storage.backing.scratch.warn_if_over_limit(self.nbytes, action)
        return load([self])[0]

    def _read_pieces(self) -> Iterator[Tensor]:
        """For the layers that don't import torch. Each piece's memory is used for the next."""
        return (piece for batch in batches([self]) for _, piece in batch)

    def is_shared(self) -> bool:
        return False  # torch's own would reach for the memory, where it can't raise.

    def data_ptr(self) -> NoReturn:
        raise NotImplementedError(_NO_MEMORY)  # The RuntimeError that PEFT's merging allows for.

    def share_memory_(self) -> NoReturn:
        raise RuntimeError(_NO_MEMORY)

    def tolist(self) -> Any:
        return self._read_whole("tolist()").tolist()

    # torch.tensor() asks for these with dispatch switched off, if it is given a list of tensors.
    def __float__(self) -> float:
        return float(self._read_number())

    def __complex__(self) -> complex:
        return complex(self._read_number())

    def __int__(self) -> int:
        return int(self._read_number())

    def __index__(self) -> int:
        return self._read_number().__index__()

    def _read_number(self) -> Tensor:
        """If it is not one number, then zeros of its shape, for torch to refuse."""
        if self.numel() == 1:
            return self._read_whole("a conversion")
        return torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape)

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, since a change to it could not be written back."""
        array = self._read_whole("numpy()").numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("copy"):
            raise BufferError("a DiskTensor has no memory to share; pass copy=True")
        return self._read_whole("DLPack").__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, which loads without this package."""
        plain = self._read_whole("pickling").requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __copy__(self) -> DiskTensor:
        return wrap(copying.copy(self._disk_view))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """On disk too. Views of one storage become views of one copy."""
        view = self._disk_view
        if id(view.storage) not in memo:
            with locked([view.storage]):
                check_sound([view.storage])
                shared = view.storage.backing.share(view.storage)
                copies = [shared] if shared else views.copy_storages([view.storage])
                memo[id(view.storage)] = (*copies, view.storage)
        copy = wrap(View(memo[id(view.storage)][0], view.meta, view.device))
        attributes = {name: value for name, value in vars(self).items() if value is not view}
        vars(copy).update(copying.deepcopy(attributes, memo))
        copy.requires_grad_(self.requires_grad)
        if isinstance(copy, torch.nn.Parameter):
            copy._disk_view.storage.backing.note_copy(copy)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        """With the values, if they are few and can be read."""
        if self.numel() <= _MOST_PRINTED:
            with suppress(RuntimeError, OSError):
                plain = repr(load([self])[0]).removeprefix("tensor")
                return "DiskTensor" + plain.replace("\n ", "\n     ")
        return f"DiskTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, specification: str) -> str:
        if self.dim():
            return object.__format__(self, specification)
        return format(self.item(), specification)


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def wrap(view: View) -> DiskTensor:
    """No other tensor may have this view."""
    tensor: DiskTensor = make_wrapper(DiskTensor, view.meta, view.device, view.storage.nbytes)
    refuse_address(tensor, _NO_MEMORY)
    tensor._disk_view = view
    return tensor


def view_of(tensor: DiskTensor) -> View:
    return tensor._disk_view


def operand_of(tensor: Tensor) -> Operand:
    return tensor._disk_view if isinstance(tensor, DiskTensor) else tensor


def load(tensors: Sequence[DiskTensor], device: torch.device | None = None) -> list[Tensor]:
    """Plain copies, however large."""
    storages = [each._disk_view.storage for each in tensors]
    with locked(storages):
        check_sound(storages)
        return views.load([each._disk_view for each in tensors], device)


def snapshot(
    tensors: Sequence[DiskTensor], scratch: Scratch, device: torch.device | None
) -> list[Tensor]:
    """Plain copies. If they are large together, they are on the CPU and backed by a file.

    Large ones that are lent stay DiskTensors.
    """
    filled = [each._disk_view for each in tensors if each.numel()]
    size = sum(view.meta.nbytes for view in filled)
    if size <= max(LARGEST_IN_MEMORY, scratch.memory_limit // 4):
        return load(tensors, device)
    storages = [view.storage for view in filled]
    try:
        with locked(storages):
            check_sound(storages)
            lent = borrow(filled)
            copies = map(wrap, lent) if lent else iter(MappedCopy(filled, scratch.folders).fill())
    except OSError as error:  # If it is the tensors' own, the load meets it again.
        message = f"{size:,} bytes are copied into memory, because swap_dir can't take a copy"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)
        return load(tensors, device)
    cpu = torch.device("cpu")
    return [next(copies) if each.numel() else load([each], cpu)[0] for each in tensors]


def to_stream(tensor: Tensor) -> Tensor:
    """For a saver: the same values, from their file if they are mapped from one."""
    view = view_in_file(tensor)
    return wrap(view) if view else tensor


def is_read_only(tensor: DiskTensor) -> bool:
    return isinstance(tensor._disk_view.storage.backing, ReadOnlyBacking)


def copy_on_disk(tensors: Sequence[DiskTensor]) -> list[DiskTensor]:
    """However small they are."""
    storages = [each._disk_view.storage for each in tensors]
    pairs = [(views.empty_like(each._disk_view), each._disk_view) for each in tensors]
    with locked(storages):
        check_sound(storages)
        views.copy(pairs)
    return [wrap(copy) for copy, _ in pairs]


def check_readable(tensors: Iterable[Tensor]) -> None:
    storages = [each._disk_view.storage for each in tensors if isinstance(each, DiskTensor)]
    with locked(storages):  # A job may yet fail.
        check_sound(storages)


def fill(pairs: Sequence[tuple[View, Tensor]]) -> None:
    """Copy tensors, which have passed check_readable(), to views that the caller has locked."""
    with locked(each._disk_view.storage for _, each in pairs if isinstance(each, DiskTensor)):
        views.copy([(view, view_in_file(each) or operand_of(each)) for view, each in pairs])


def take_over(assigned: Tensor, copy: Tensor) -> Tensor:
    """Whichever is to stand for both: a tensor that was on disk in its own right, or its copy.

    The first takes the copy's place on disk, so that it and its views see what is written there.
    """
    if not (isinstance(assigned, DiskTensor) and isinstance(copy, DiskTensor)):
        return copy
    old, new = assigned._disk_view, copy._disk_view
    is_alike = old.place()[1:] == new.place()[1:] and old.device == new.device
    if not (is_alike and old.is_whole() and old.storage.backing.is_for_one_storage):
        return copy
    with locked([], [old.storage]):
        old.storage.swap_with(new.storage)
    return assigned


def batches(
    tensors: Sequence[DiskTensor], *, behind: int = 0
) -> Generator[list[tuple[int, Tensor]], None, None]:
    """Their values in row-major order, as (which tensor, host memory that a later batch uses).

    Finish with all but the last `behind` batches before taking the next.
    """
    if not tensors:
        return  # With no buffer made: torch aborts on a new view late in the interpreter's exit.
    sources = [views.aligned([each._disk_view], range(each.dim()))[0] for each in tensors]
    storages = [source.storage for source in sources]
    limit = min(each.backing.scratch.memory_limit for each in storages)
    storages = list({each.backing: each for each in storages}.values())
    with closing(views.batches(sources, limit, behind=behind)) as remaining:
        while True:
            with locked(storages):
                check_sound(storages)
                batch = next(remaining, None)
            if batch is None:
                return
            yield [(at, values) for at, _, values in batch]
