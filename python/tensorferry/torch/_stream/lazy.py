"""A checkpoint's tensors, on which torch's operators are recorded instead of run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._compat.operators import Signature, decompose, signature_of
from ..._compat.tensors import NO_TORCH_FUNCTION, make_wrapper, refuse_address
from ..._convert.sources import read_contents
from ..._disk.nested import leaves_of_kind, replaced
from ..._errors import FormatError
from ..._formats.contents import Block, StoredTensor
from ..._formats.kinds import shown
from ..._native import File
from ..._types import AnyPath
from .._safetensors.dtypes import DTYPES
from .._tensors import CPU
from .blocks import CheckedBlock, CheckpointFile
from .reader import on_disk
from .sources import Computed, Held, Joined, Source, Stored
from .transfer import pieces_of, read_bytes, read_tensors, values_in

_RESHAPING = {"view", "unsafe_view", "squeeze", "unsqueeze", "reshape_alias"}
_SAME_VALUES = {"detach", "alias", "clone", "lift_fresh"}


class LazyTensor(Tensor):
    """Always contiguous, whatever made it. It stands for values, and shares no memory."""

    __torch_function__ = NO_TORCH_FUNCTION
    source: Source

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := decompose(func, args, kwargs)) is not NotImplemented:
            return result
        signature = signature_of(func)
        if signature.name == "equal":
            return _are_equal(*(defer(each).source for each in args))
        if signature.name == "copy_" and not isinstance(args[0], LazyTensor):
            return args[0].copy_(on_disk(args[1].source))
        if signature.changed or signature.name in ("local_scalar_dense", "as_strided"):
            raise NotImplementedError(f"{signature.name}() needs a tensor that has been read")
        arguments = dict(zip(signature.positional, args, strict=False)) | kwargs
        made = _rearranged(signature, arguments) or _computed(signature, arguments)
        return replaced(made, Source, lazy)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def _meta(source: Source) -> Tensor:
    return torch.empty(source.shape, dtype=source.dtype, device="meta")


def lazy(source: Source) -> LazyTensor:
    tensor: LazyTensor = make_wrapper(LazyTensor, _meta(source), CPU, source.nbytes)
    refuse_address(tensor, "this tensor has not been read from its checkpoint")
    tensor.source = source
    return tensor


def read(tensor: Tensor) -> Tensor:
    """A plain tensor with its values."""
    return read_tensors([tensor.source], CPU)[0] if isinstance(tensor, LazyTensor) else tensor


def defer(tensor: Tensor) -> LazyTensor:
    """So that what is done to a tensor, on disk or not, is recorded too."""
    return tensor if isinstance(tensor, LazyTensor) else lazy(Held(tensor.detach()))


def evaluate(tensor: Tensor) -> Tensor:
    """As read(), but what is only a view of a deferred tensor is given as that view."""
    is_view = isinstance(tensor, LazyTensor) and isinstance(tensor.source, Held)
    return tensor.source.tensor if is_view else read(tensor)  # type: ignore[attr-defined]


def _are_equal(first: Source, second: Source) -> bool:
    if first.shape != second.shape:
        return False
    if first is second or (first.runs and (first.dtype, first.runs) == (second.dtype, second.runs)):
        return True
    for start, piece in pieces_of(first):
        other = second.narrow(0, start, piece.shape[0]) if piece.shape else second
        if not torch.equal(*(values_in(read_bytes(each), each) for each in (piece, other))):
            return False
    return True


def _rearranged(signature: Signature, arguments: dict[str, Any]) -> Source | list[Source] | None:
    """For the operators whose result can be read in part."""
    name, first = signature.name, next(iter(arguments.values()))
    if name in ("cat", "stack"):
        return _joined(first, arguments.get("dim", 0), is_stacked=name == "stack")
    if not isinstance(first, LazyTensor) or "dtype" in signature.positional:
        return None
    source = first.source
    if name in _SAME_VALUES:
        return source
    if name == "to_copy":
        return source.cast(arguments.get("dtype") or source.dtype)
    if not signature.gives_view:
        return None

    outline = signature.call(arguments | {"self": _meta(source)})  # It checks the arguments too.
    dims = max(len(source.shape), 1)
    dim = arguments.get("dim", 0)
    if name in _RESHAPING:
        return source.reshape(outline.shape)
    if name == "permute":
        return source.permute([each % dims for each in arguments["dims"]])
    if name in ("t", "transpose") and source.shape:
        order = list(range(dims))
        one, other = arguments.get("dim0", 0), arguments.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
        return source.permute(order)
    if name == "select":
        at = arguments["index"] % source.shape[dim]
        return source.narrow(dim % dims, at, 1).reshape(outline.shape)
    if name == "slice" and arguments.get("step", 1) == 1:
        kept = range(source.shape[dim])[arguments.get("start") : arguments.get("end")]
        return source.narrow(dim % dims, kept.start, len(kept))
    if name in ("split", "split_with_sizes", "unbind"):
        lengths = [1 if name == "unbind" else each.shape[dim] for each in outline]
        parts = zip(accumulate(lengths, initial=0), lengths, outline, strict=False)
        return [source.narrow(dim % dims, at, n).reshape(each.shape) for at, n, each in parts]
    return None


def _joined(tensors: Sequence[Tensor], dim: int, *, is_stacked: bool) -> Source | None:
    sources = [each.source for each in tensors if isinstance(each, LazyTensor)]
    if len(sources) < len(tensors):
        return None
    dim = range(len(sources[0].shape) + is_stacked)[dim]
    if is_stacked:
        sources = [each.reshape((*each.shape[:dim], 1, *each.shape[dim:])) for each in sources]
    if len({(each.shape[:dim], each.shape[dim + 1 :], len(each.shape)) for each in sources}) > 1:
        return None  # For torch to refuse.
    dtype = reduce(torch.promote_types, {each.dtype for each in sources})
    return Joined([each.cast(dtype) for each in sources], dim)


def _computed(signature: Signature, arguments: dict[str, Any]) -> Any:
    inputs = [each.source for each in leaves_of_kind(arguments, LazyTensor)]

    def on_meta(tensor: Tensor) -> Tensor:
        return _meta(tensor.source) if isinstance(tensor, LazyTensor) else tensor.to("meta")

    def function_for(position: int) -> Callable[..., Tensor]:
        def function(*values: Tensor) -> Tensor:
            remaining, device = iter(values), values[0].device

            def given(each: Tensor) -> Tensor:
                is_lazy = isinstance(each, LazyTensor)
                return next(remaining).contiguous() if is_lazy else each.to(device)

            results: list[Tensor] = leaves_of_kind(
                signature.call(replaced(arguments, Tensor, given)), Tensor
            )
            return results[position]

        return function

    outline = signature.call(replaced(arguments, Tensor, on_meta))
    positions = iter(range(len(leaves_of_kind(outline, Tensor))))
    operands = leaves_of_kind(arguments, Tensor)

    def source_of(meta: Tensor) -> Source:
        by_rows = signature.is_pointwise and all(
            each.dim() == meta.dim() and each.shape[:1] == meta.shape[:1]
            if isinstance(each, LazyTensor)
            else each.dim() < meta.dim()
            for each in operands
        )
        return Computed(function_for(next(positions)), inputs, meta.dtype, meta.shape, by_rows)

    return replaced(outline, Tensor, source_of)


def open_checkpoint(path: AnyPath | Iterable[AnyPath]) -> dict[str, Tensor]:
    """Of a file, a shard index, a folder, or several. Files close with the last of the tensors."""
    paths = [path] if isinstance(path, str | bytes | os.PathLike) else path
    files: dict[File, CheckpointFile] = {}
    blocks: dict[Block, CheckedBlock] = {}

    def checked(block: Block) -> CheckedBlock:
        if block.file not in files:
            files[block.file] = CheckpointFile(block.file)
        return blocks.get(block) or blocks.setdefault(block, CheckedBlock(block, files[block.file]))

    tensors: dict[str, Tensor] = {}
    with ExitStack() as opened:
        for each in map(os.fsdecode, paths):
            contents = read_contents(each, opened)
            if contents.format == "DCP":
                raise FormatError(
                    f"{each}: a distributed checkpoint can't be streamed; "
                    "make safetensors of it with `tensorferry convert`"
                )
            for name, stored in contents.tensors.items():
                source = _source_of(stored, checked(stored.chunks[0].block))
                if source is None:
                    problem = f"is {stored.dtype}, in a packed form that can't be streamed"
                    raise TypeError(f"{each}: tensor {shown(name)} {problem}")
                tensors[name] = lazy(source)
        opened.pop_all()
    return tensors


def _source_of(stored: StoredTensor, block: CheckedBlock) -> Source | None:
    dtype, chunk = DTYPES.get(stored.dtype), stored.chunks[0]
    if dtype is None or stored.dtype == "F4" or chunk.sign_bytes:
        return None
    strides = chunk.strides if tuple(chunk.shape) == tuple(stored.shape) else None
    return Stored(block, chunk.start, dtype, stored.shape, strides)
