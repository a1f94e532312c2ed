"""The insides of tensors, subclasses and DTensor, which is imported late because that is slow."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .lookup import find

if TYPE_CHECKING:
    from .._native import _Step

_set_grad_enabled = find("torch._C", "_set_grad_enabled") or torch.set_grad_enabled
_refuse_address = find("torch._C", "_set_storage_data_ptr_access_error_msg")
_refuse_address_to_write = find("torch._C", "_set_throw_on_mutable_data_ptr")
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_torch_function: Any = torch._C.DisableTorchFunctionSubclass


def without_grad() -> _Step:
    """For a Guard. Ctrl-C can leave torch.no_grad() in force."""
    return _set_grad_enabled, False, torch.is_grad_enabled()


def in_grad_mode(is_enabled: bool) -> _Step:
    """For a Guard within one that has autograd off."""
    return _set_grad_enabled, is_enabled, False


def make_wrapper(kind: Any, like: Tensor, device: torch.device, storage_bytes: int) -> Any:
    """A tensor of a subclass that has no memory, and is otherwise like another."""
    if torch.is_inference_mode_enabled():  # Its views must be able to share a version counter.
        with torch.inference_mode(False):
            return make_wrapper(kind, like, device, storage_bytes)
    tensor = Tensor._make_wrapper_subclass(
        kind,
        like.shape,
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=like.dtype,
        device=device,
        storage_size=storage_bytes,
    )
    return with_lazy_signs(tensor, like)


def refuse_address(wrapper: Tensor, message: str) -> None:
    """Make whatever reaches for a wrapper's memory raise. It would follow a null pointer."""
    if _refuse_address:
        _refuse_address(wrapper.untyped_storage()._cdata, message)
    elif _refuse_address_to_write:  # 2.6 has only this, with a message of its own.
        _refuse_address_to_write(wrapper)


def with_lazy_signs(tensor: Tensor, like: Tensor) -> Tensor:
    """Mark a new tensor as conjugated or negated, if another is."""
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def is_composite(value: object) -> bool:
    """Whether it is a subclass made of other tensors, such as codes and scales, but no DTensor."""
    kind = type(value)
    return hasattr(kind, "__tensor_flatten__") and not hasattr(kind, "device_mesh")


def parts_of(composite: Any) -> dict[str, Tensor]:
    return {name: getattr(composite, name) for name in composite.__tensor_flatten__()[0]}


def recipe_of(composite: Any) -> tuple[Any, ...]:
    """What compose() needs beside the class and the parts."""
    return composite.__tensor_flatten__()[1], tuple(composite.shape), composite.stride()


def compose(kind: Any, parts: dict[str, Tensor], recipe: Sequence[Any]) -> Tensor:
    context, shape, strides = recipe
    composite: Tensor = kind.__tensor_unflatten__(parts, context, torch.Size(shape), strides)
    return composite


def with_parts(composite: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """Itself, if they are its own."""
    if all(part is getattr(composite, name) for name, part in parts.items()):
        return composite
    return compose(type(composite), parts, recipe_of(composite))


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    try:
        return tensor._indices(), tensor._values()
    except AttributeError:
        coalesced = tensor.coalesce()
        return coalesced.indices(), coalesced.values()


def dtensor_around(
    shard: Tensor,
    mesh: Any,
    placements: tuple[Any, ...],
    shape: torch.Size,
    stride: tuple[int, ...],
) -> Tensor:
    """The shard stays on its device, whatever the mesh's is."""
    from torch.distributed.tensor import DTensor

    make_spec = find("torch.distributed.tensor._dtensor_spec", "DTensorSpec")
    make_meta = find("torch.distributed.tensor._dtensor_spec", "TensorMeta")
    if make_spec and make_meta:
        spec = make_spec(mesh, placements, tensor_meta=make_meta(shape, stride, shard.dtype))
        return DTensor(shard, spec, requires_grad=False)
    moved = DTensor.from_local(shard, mesh, placements, run_check=False, shape=shape, stride=stride)
    return moved.to(shard.device)


def distribute_own_copy(whole: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """A DTensor cut from this rank's own copy. No other rank need take part."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:  # From 2.7.
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicated.redistribute(placements=placements)
