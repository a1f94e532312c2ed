"""Running torch's operators on streamed weights, with no more of them in memory than is needed.

Each function gives NotImplemented for what it does not cover. In the end that leaves an operator
to DiskTensor, which is always right.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from ..._compat.operators import Signature, is_in_backward, signature_of
from ..._compat.tensors import in_grad_mode
from ..._disk.nested import leaves_of_kind, replaced
from ..._disk.operations import can_go_in_pieces, needs_no_values
from ..._disk.tensor import DiskTensor, view_of, wrap
from ..._disk.view import View, is_dense, memory_order, tensor_in
from ..._native import Guard
from .backing import WeightBacking
from .sources import Source
from .training import watch_copy
from .transfer import read_bytes
from .weights import Part, Use, Weight
from .widening import is_worth_widening, times_weight

Arguments = dict[str, Any]

# The names of each product's factors.
_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_BAG_MAXIMUM = 2


class StreamedBacking(WeightBacking):
    def note_copy(self, copy: Tensor) -> None:
        assert isinstance(copy, DiskTensor)
        watch_copy(copy, view_of(copy).storage.key.name, self.scratch)

    def compute(self, operator: Any, args: Any, kwargs: Arguments) -> Any:
        signature = signature_of(operator)
        if needs_no_values(signature):
            return NotImplemented
        arguments = dict(zip(signature.positional, args, strict=False)) | kwargs
        if signature.name == "copy_" and _own_view(self, args[0]):
            return _load(self, *args[:2])
        if leaves_of_kind([arguments.get(name) for name in signature.changed], DiskTensor):
            return NotImplemented
        special = None if signature.changed else _SPECIAL.get(signature.name)
        result = special(self, signature, arguments) if special else NotImplemented
        return _on_whole(self, signature, arguments) if result is NotImplemented else result


def _own_view(backing: WeightBacking, value: object) -> View | None:
    """If it is one of this model's weights, or a view of one, that holds any values."""
    if not isinstance(value, DiskTensor):
        return None
    view = view_of(value)
    is_usual = view.meta.numel() and not (view.meta.is_conj() or view.meta.is_neg())
    return view if view.storage.backing is backing and is_usual else None


def _load(backing: WeightBacking, target: DiskTensor, values: object) -> Any:
    """As load_state_dict does it, which is also the way out of a failed change."""
    view = view_of(target)
    if not (isinstance(values, Tensor) and values.shape == target.shape and view.is_whole()):
        return NotImplemented
    if values.is_meta or values.layout is not torch.strided or values.is_quantized:
        return NotImplemented  # For torch to refuse, before anything has changed.
    if isinstance(values, DiskTensor) and view_of(values).storage is view.storage:
        return NotImplemented
    backing.overwrite(view, values)
    return target


def _rows_of(view: View) -> tuple[Weight, int, int]:
    weight: Weight = view.storage.key
    start, end = view.byte_range()
    return weight, start // weight.row_bytes, -(-end // weight.row_bytes)


def _in_part(view: View, part: Part, memory: Tensor) -> Tensor:
    return tensor_in(memory[view.byte_range()[0] - part.offset :], view.meta)


def _parts_in(backing: WeightBacking, arguments: Arguments) -> dict[View, Part]:
    views = filter(None, (_own_view(backing, t) for t in leaves_of_kind(arguments, DiskTensor)))
    return {view: backing.supply.part_for(*_rows_of(view)) for view in views}


def _on_whole(backing: WeightBacking, signature: Signature, arguments: Arguments) -> Any:
    """The operator itself, so the result has the same bits as with the weights in memory."""
    supply, part_of = backing.supply, _parts_in(backing, arguments)
    parts = list(dict.fromkeys(part_of.values()))
    if not parts or signature.gives_object:  # That could hold on to memory which is reused.
        return NotImplemented
    if supply.room_for(parts) > supply.limit:
        if can_go_in_pieces(signature):
            return NotImplemented
        raise supply.refusal(parts, f"{signature.name}()")

    # An LSTM's kernel keeps what backward needs only while autograd is on.
    grad_mode = in_grad_mode(torch.is_grad_enabled())

    def call(memories: list[Tensor]) -> Any:
        def in_memory(tensor: DiskTensor) -> Tensor:
            part = part_of.get(view := view_of(tensor))
            return tensor if part is None else _in_part(view, part, memories[parts.index(part)])

        def own(tensor: Tensor) -> Tensor:
            """A few operators hand back an argument, and their schemas don't say so."""
            if tensor.layout is not torch.strided:  # A sparse tensor holds on to its values.
                return tensor if signature.changed else tensor.clone()
            storage = tensor.untyped_storage() if type(tensor) is Tensor else None
            return (
                tensor.clone() if any(storage is m.untyped_storage() for m in memories) else tensor
            )

        given = replaced(arguments, DiskTensor, in_memory)
        with Guard(grad_mode):
            return replaced(signature.call(given), Tensor, own)

    return backing.supplying([part.weight for part in parts], supply.use, parts, call)


def _cast(backing: WeightBacking, signature: Signature, arguments: Arguments) -> Any:
    """It stays on disk, because half(), autocast and autograd all keep what they have cast."""
    view = _own_view(backing, arguments["self"])
    if view is None or arguments.get("pin_memory") or not is_dense(view.meta):
        return NotImplemented
    weight: Weight = view.storage.key
    meta = view.meta
    device = torch.empty(0, device=arguments.get("device") or view.device).device
    is_strided = arguments.get("layout") in (None, torch.strided)
    if device != view.device or meta.dtype != weight.source.dtype or not is_strided:
        return NotImplemented
    dtype = arguments.get("dtype") or meta.dtype
    layout = arguments.get("memory_format") or torch.preserve_format
    like = torch.empty_like(meta, memory_format=layout)
    if like.stride() == meta.stride():
        storage = backing.derive(weight, dtype, lambda source: source.cast(dtype))
    elif view.is_whole():
        before, after = memory_order(meta), memory_order(like)
        stored, order = [meta.shape[dim] for dim in before], [before.index(dim) for dim in after]
        storage = backing.derive(
            weight,
            (dtype, *stored, *order),
            lambda source: source.reshape(stored).permute(order).cast(dtype),
        )
    else:
        return NotImplemented
    flat = torch.empty(storage.nbytes // dtype.itemsize, dtype=dtype, device="meta")
    cast = flat.as_strided(like.shape, like.stride(), meta.storage_offset())
    return wrap(View(storage, cast, view.device))


def _product(backing: WeightBacking, signature: Signature, arguments: Arguments) -> Any:
    """In pieces, if a factor is a large matrix."""
    names = _PRODUCTS[signature.name]
    for side, name in enumerate(names):
        view = _own_view(backing, arguments[name])
        if view is None or view.meta.dim() < 2 or "out_dtype" in arguments:
            continue
        weight, start, stop = _rows_of(view)
        part = backing.supply.part_for(weight, start, stop)
        step = backing.supply.rows_in_piece(part, lambda: _parts_in(backing, arguments).values())
        for dim in (-2, -1):
            is_of_rows = view.meta.stride(dim) * view.meta.itemsize == weight.row_bytes
            if is_of_rows and step < view.meta.shape[dim] == stop - start:
                if dim == (-2, -1)[side]:
                    return _joined_product(signature, arguments, name, dim, step)
                return _summed_product(signature, arguments, side, step)
    if signature.name == "mm" and _is_slow_in_backward(*arguments.values()):
        return _on_whole(backing, signature._replace(operator=times_weight), arguments)
    return NotImplemented


def _is_slow_in_backward(gradient: Tensor, weight: Tensor, *others: object) -> bool:
    """Not in a forward pass that checkpointing repeats, which must give the same bits again."""
    if not is_in_backward() or torch.is_grad_enabled() or others or type(gradient) is not Tensor:
        return False
    is_usual = gradient.layout is torch.strided and gradient.dtype == weight.dtype
    return is_usual and weight.stride(1) == 1 and is_worth_widening(weight)


def _joined_product(
    signature: Signature, arguments: Arguments, name: str, dim: int, step: int
) -> Any:
    """Each piece of the weight gives a piece of the result."""
    weight, result = arguments[name], None
    length = weight.shape[dim]
    result_dim = -1 if signature.name.endswith("mv") else dim
    bias = arguments["self"] if signature.name.startswith("add") else None
    is_bias_cut = bias is not None and bias.dim() >= -result_dim and bias.shape[result_dim] > 1
    for start in range(0, length, step):
        size = min(step, length - start)
        cut = {name: weight.narrow(dim, start, size)}
        if bias is not None and is_bias_cut:
            cut["self"] = bias.narrow(result_dim, start, size)
        piece = signature.call(arguments | cut)
        if result is None:
            shape = list(piece.shape)
            shape[result_dim] = length
            result = piece.new_empty(shape)
        result.narrow(result_dim, start, size).copy_(piece)
    assert result is not None
    return result


def _summed_product(signature: Signature, arguments: Arguments, side: int, step: int) -> Any:
    """The pieces are along the dimension that is summed over."""
    left, right = names = _PRODUCTS[signature.name]
    right_dim = 0 if signature.name.endswith("mv") else -2
    length, total = arguments[left].shape[-1], None
    if length != arguments[right].shape[right_dim]:
        return signature.call(replaced(arguments, Tensor, _outline))  # For torch to refuse.
    for start in range(0, length, step):
        size = min(step, length - start)
        cut = {
            left: arguments[left].narrow(-1, start, size),
            right: arguments[right].narrow(right_dim, start, size),
        }
        once = {"beta": 0} if start and signature.name.startswith("add") else {}
        piece = signature.call(arguments | cut | once)
        total = (
            piece.to(_WIDER.get(piece.dtype, piece.dtype)) if total is None else total.add_(piece)
        )
    assert total is not None
    return total.to(arguments[names[side]].dtype)


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _table(backing: WeightBacking, value: object) -> View | None:
    """If its first dimension is that of a weight which is not in memory."""
    view = _own_view(backing, value)
    if view is None or not view.meta.dim() or not view.is_whole():
        return None
    weight: Weight = view.storage.key
    has_rows = view.meta.stride(0) * view.meta.itemsize == weight.row_bytes
    has_rows &= len(view.meta) == weight.rows and view.meta.dim() > 1
    return view if has_rows and not backing.supply.is_resident(weight.whole) else None


def _for_experts(
    backing: WeightBacking, view: View, experts: Sequence[int], use: Callable[[int, Tensor], object]
) -> None:
    supply, like = backing.supply, view.meta[0]
    parts = [view.storage.key.part(expert, expert + 1) for expert in experts]
    if parts and supply.room_for(parts[:1]) > supply.limit:
        raise supply.refusal(parts[:1], "one expert")

    def call(at: int, memory: Tensor) -> None:
        use(experts[at], tensor_in(memory, like))

    backing.supplying([view.storage.key], supply.use_each, parts, call)


def _grouped_product(backing: WeightBacking, signature: Signature, arguments: Arguments) -> Any:
    """Rows that are sorted by expert, times a stack of experts. Those with no rows are not read."""
    inputs, stack, ends, *others = [*arguments.values(), None]
    view = _table(backing, stack)
    if view is None or ends is None or any(each is not None for each in others):
        return NotImplemented
    if view.storage.key.use is not Use.ROUTED or (inputs.dim(), stack.dim()) != (2, 3):
        return NotImplemented
    if ends.shape != stack.shape[:1] or isinstance(inputs, DiskTensor):
        return NotImplemented
    groups = [slice(*each) for each in pairwise([0, *ends.tolist()])]
    result = inputs.new_zeros(len(inputs), stack.shape[2])

    def multiply(expert: int, values: Tensor) -> None:
        torch.mm(inputs[groups[expert]], values, out=result[groups[expert]])

    _for_experts(backing, view, [at for at, g in enumerate(groups) if g.start < g.stop], multiply)
    return result


def _gather(backing: WeightBacking, signature: Signature, arguments: Arguments) -> Any:
    """Only the rows that the indices name are read."""
    name = signature.name
    table_name = "self" if name.startswith("index") else "weight"
    ids_name = "index" if name == "index_select" else "indices"
    view, ids = _table(backing, arguments[table_name]), arguments[ids_name]
    if name == "index":
        ids = ids[0] if len(ids) == 1 else None
    if view is None or ids is None or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if arguments.get("dim", 0) % view.meta.dim() or arguments.get("mode") == _BAG_MAXIMUM:
        return NotImplemented
    weight: Weight = view.storage.key
    listed: list[int] = ids.reshape(-1).tolist()
    if name == "index":
        listed = [row + weight.rows if row < 0 else row for row in listed]
    rows = sorted(set(listed))
    if rows and not 0 <= rows[0] <= rows[-1] < weight.rows:
        raise IndexError(f"index out of range in {weight.name!r}, which has {weight.rows} rows")

    if (
        weight.use is Use.ROUTED
        and name.startswith("index")
        and (name == "index" or ids.dim() == 1)
    ):
        return _gather_experts(backing, view, listed).view(*ids.shape, *view.meta.shape[1:])
    place = {row: at for at, row in enumerate(rows)}
    places = torch.tensor([place[row] for row in listed], dtype=ids.dtype, device="cpu")
    places = places.view(ids.shape).to(ids.device)
    changed: Arguments = {
        table_name: backing.supplying([weight], _read_rows, backing, view, rows),
        ids_name: [places] if name == "index" else places,
    }
    if "padding_idx" in arguments:
        changed["padding_idx"] = place.get(arguments["padding_idx"], -1)
    return signature.call(arguments | changed)


def _gather_experts(backing: WeightBacking, view: View, experts: list[int]) -> Tensor:
    meta, positions = view.meta, defaultdict(list)
    for at, expert in enumerate(experts):
        positions[expert].append(at)
    shape = len(experts), *meta.shape[1:]
    result = torch.empty_strided(shape, meta.stride(), dtype=meta.dtype, device=view.device)

    def copy(expert: int, values: Tensor) -> None:
        for at in positions[expert]:
            result[at].copy_(values)

    _for_experts(backing, view, sorted(positions), copy)
    return result


def _read_rows(backing: WeightBacking, view: View, rows: list[int]) -> Tensor:
    weight: Weight = view.storage.key
    runs = [list(run) for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0])]
    source = weight.source.rows([(run[0][1], len(run)) for run in runs] or [(0, 0)])
    if weight.source.runs is None and _costs_more(source, weight):
        return tensor_in(read_bytes(weight.source, view.device), view.meta)[rows]
    memory = read_bytes(source, view.device, checked=len(rows) == weight.rows)
    backing.supply.other_bytes_read += source.nbytes
    return tensor_in(memory, view.meta[: len(rows)])


def _costs_more(rows: Source, weight: Weight) -> bool:
    """As the rows of a table that is stored transposed do."""
    return sum(raw.nbytes for raw in rows.to_read()) > weight.whole.transfer.bytes_to_read


_GATHERS = ("embedding", "embedding_bag", "embedding_bag_forward_only", "index", "index_select")
_SPECIAL: dict[str, Callable[[WeightBacking, Signature, Arguments], Any]] = {
    "to_copy": _cast,
    "grouped_mm": _grouped_product,
    "grouped_mm_fallback": _grouped_product,  # Of transformers, where torch lacks the other.
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(_GATHERS, _gather),
}
