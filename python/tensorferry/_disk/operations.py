"""Any operator of torch's, with views on disk among its arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._compat.operators import Signature, signature_of, wait_for_collective
from .._io.strides import dense_strides
from . import piecewise
from .nested import leaves_of_kind, replaced
from .storage import check_sound, editing, locked
from .view import Operand, View, load, memory_order, meta_of, write

# A smaller tensor is simply read, and what is computed from it is a plain tensor.
SMALLEST_PIECEWISE = 1 << 20

# Elementwise, but not tagged so in every release. The first few never read what they change.
_OVERWRITING = {"copy_", "fill_", "zero_"}
_ELEMENTWISE = _OVERWRITING | {"clone", "to_copy", "masked_fill_", "eq", "ne", "isfinite"}
_ELEMENTWISE |= {"zeros_like", "ones_like", "full_like"}
_REDUCTIONS = {"linalg_vector_norm", "sum", "mean", "max", "min", "amax", "amin", "any", "all"}
_REDUCTIONS |= {"count_nonzero"}

Arguments = dict[str, Any]  # By name. Those that were left out have their defaults.


def _views_in(value: Any) -> list[View]:
    return list(dict.fromkeys(leaves_of_kind(value, View)))


def run(operator: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Give the result. An argument whose shape or storage changes is changed in place."""
    signature = signature_of(operator)
    arguments = dict(zip(signature.positional, args, strict=False)) | kwargs
    if (result := _without_values(signature, arguments)) is not NotImplemented:
        return result
    changed = _views_in([arguments.get(name) for name in signature.changed])
    storages = [view.storage for view in _views_in(arguments)]
    with locked(storages, [view.storage for view in changed]):
        check_sound(storages)
        result = _in_pieces(signature, arguments)
        return _in_memory(signature, arguments, changed) if result is NotImplemented else result


def needs_no_values(signature: Signature) -> bool:
    name = signature.name
    is_about_shape = signature.gives_view or signature.changes_shape or name.startswith("new_")
    return is_about_shape or name in ("empty_like", "is_pinned", "is_set_to")


def can_go_in_pieces(signature: Signature) -> bool:
    """For some arguments, at least."""
    return signature.is_pointwise or signature.name in _ELEMENTWISE | _REDUCTIONS | {"equal"}


def _without_values(signature: Signature, arguments: Arguments) -> Any:
    name, first = signature.name, next(iter(arguments.values()))
    if name == "set_":
        return _set(arguments)
    if not isinstance(first, View):
        return NotImplemented
    if name == "is_pinned":
        return False
    if name == "is_set_to":
        other = arguments["tensor"]
        return isinstance(other, View) and first.place() == other.place()
    if name in ("resize_", "resize_as_"):
        shape = arguments.get("size") or ()
        return _resize(first, meta_of(arguments["the_template"]).shape if "as" in name else shape)
    if name == "as_strided_copy" and "out" not in arguments:
        strided = first.meta.as_strided(*list(arguments.values())[1:])
        return run(torch.ops.aten.clone.default, (_within(first, strided),), {})

    on_meta = functools.partial(replaced, kind=View, change=lambda view: view.meta.detach())
    if signature.changes_shape:
        first.meta = _within(first, signature.call(on_meta(arguments))).meta
        return first
    if signature.gives_view:
        return replaced(
            signature.call(on_meta(arguments)), Tensor, functools.partial(_within, first)
        )
    if name == "empty_like" or name.startswith("new_"):
        device = arguments.get("device") or first.device
        return signature.call(on_meta(arguments) | {"device": device})
    return NotImplemented


def _within(base: View, meta: Tensor) -> View:
    """torch checks no bounds on the meta device."""
    view = base.with_meta(meta)
    if meta.numel() and (end := view.byte_range()[1]) > view.storage.nbytes:
        raise RuntimeError(f"the view needs {end} bytes, and its storage has {view.storage.nbytes}")
    return view


def _set(arguments: Arguments) -> View:
    target, source = arguments["self"], arguments.get("source")
    if not isinstance(target, View) or not isinstance(source, View) or len(arguments) > 2:
        raise RuntimeError(
            "set_() can't make a DiskTensor and a tensor in memory share a storage; use copy_()"
        )
    target.storage, target.meta = source.storage, source.meta
    return target


def _resize(view: View, shape: Any) -> View:
    """One that grows moves to a new storage, which its other views don't see."""
    meta, shape = view.meta, torch.Size(shape)
    if shape == meta.shape:
        return view
    start = int(meta.storage_offset())
    kept = view.storage.nbytes // meta.itemsize - start
    if shape.numel() <= kept:
        view.meta = meta.as_strided(shape, dense_strides(shape))
        return view
    storage = view.storage.backing.scratch.allocate(shape.numel() * meta.itemsize)
    flat = View.over(storage, meta.dtype, (shape.numel(),), view.device)
    old = view.with_meta(meta.as_strided((kept,), (1,)))
    run(torch.ops.aten.copy_.default, (flat[(slice(kept),)], old), {})
    view.storage, view.meta = storage, flat.meta.view(shape)
    return view


def _in_pieces(signature: Signature, arguments: Arguments) -> Any:
    name = signature.name
    if all(view.meta.nbytes < SMALLEST_PIECEWISE for view in _views_in(arguments)):
        return NotImplemented
    operands = {key: value for key, value in arguments.items() if isinstance(value, Operand)}
    metas = [meta_of(each) for each in operands.values()]
    if any(meta.layout is not torch.strided or meta.is_quantized for meta in metas):
        return NotImplemented
    if name == "equal":
        return piecewise.equal(*operands.values())
    if signature.is_pointwise or name in _ELEMENTWISE:
        return _elementwise(signature, arguments, operands)
    if name in _REDUCTIONS and list(operands) == ["self"] and signature.results == 1:
        view, dims = arguments["self"], arguments.get("dim")
        if dims is None or (dims == [] and name not in ("any", "all")):
            value = piecewise.reduce(name, view, arguments.get("dtype"), arguments.get("ord", 2))
            return value.view([1] * view.meta.dim()) if arguments.get("keepdim") else value
    return NotImplemented


def _elementwise(signature: Signature, arguments: Arguments, operands: dict[str, Operand]) -> Any:
    if signature.results != 1 or arguments.get("layout") not in (None, torch.strided):
        return NotImplemented
    if arguments.get("pin_memory") or str(arguments.get("device")) == "meta":
        return NotImplemented
    # A tensor without dimensions has less say in the result's dtype, so it stays as it is.
    scalars = {key: each for key, each in operands.items() if not meta_of(each).dim()}
    operands = {key: each for key, each in operands.items() if key not in scalars}
    # Not torch.broadcast_shapes, whose first call imports sympy.
    shape = torch.ops.aten.broadcast_tensors([*map(_outline, operands.values())])[0].shape
    changed = signature.changed[0] if signature.changed else None
    if changed and not _can_change_in_pieces(changed, operands, shape):
        return NotImplemented
    fixed = arguments | replaced(scalars, View, lambda view: load([view])[0])
    order = None
    if (layout := fixed.pop("memory_format", None)) not in (None, torch.preserve_format):
        order = memory_order(torch.empty(shape, device="meta", memory_format=layout))
    if "non_blocking" in fixed:
        fixed["non_blocking"] = False

    def expanded(each: Operand) -> Operand:
        meta = meta_of(each).expand(shape)
        return each.with_meta(meta) if isinstance(each, View) else meta

    result = piecewise.elementwise(
        lambda blocks: signature.call(fixed | dict(zip(operands, blocks, strict=True))),
        [expanded(each) for each in operands.values()],
        changed=list(operands).index(changed) if changed else None,
        overwrites=signature.name in _OVERWRITING or changed == "out",
        order=order,
    )
    return operands[changed] if changed else result


def _outline(operand: Operand) -> Tensor:
    shape = meta_of(operand).shape
    return torch.empty_strided(shape, [0] * len(shape), device="cpu")


def _can_change_in_pieces(key: str, operands: dict[str, Operand], shape: torch.Size) -> bool:
    """Not if one piece's write could be read by a later piece."""
    target = operands.get(key)
    if target is None or meta_of(target).shape != shape or not all(meta_of(target).stride()):
        return False
    if not isinstance(target, View):
        return True
    start, end = target.byte_range()
    for other in _views_in(operands):
        if other.storage is target.storage and other.place() != target.place():
            other_start, other_end = other.byte_range()
            if other_start < end and start < other_end:
                return False
    return True


def _in_memory(signature: Signature, arguments: Arguments, changed: list[View]) -> Any:
    """Read every view whole, compute, and write back what has changed."""
    on_disk = _views_in(arguments)
    scratch = on_disk[0].storage.backing.scratch
    scratch.warn_if_over_limit(sum(view.meta.nbytes for view in on_disk), f"{signature.name}()")
    loaded = dict(zip(on_disk, load(on_disk), strict=True))
    result = signature.call(replaced(arguments, View, loaded.__getitem__))
    wait_for_collective(signature, result)
    for view in changed:
        _resize(view, loaded[view].shape)  # As torch does to out=.
    with editing(view.storage for view in changed):
        for view in changed:  # They may overlap.
            write([(view, loaded[view])])
    originals = {id(loaded[view]): view for view in changed}
    return replaced(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))
