"""What torch's operators say of themselves, for a tensor subclass that is handed them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

GROUPED_MM: Any = getattr(torch, "_grouped_mm", None)  # functional.grouped_mm calls it.
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEWS = torch._C.DispatchKey.ADInplaceOrView
# Changed in training, which their schemas don't say.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# The foreach operators whose arguments are those of the operator for one tensor.
_SPLITTABLE = {"add", "sub", "mul", "div", "abs", "neg", "sqrt", "lerp", "zero", "copy", "norm"}


class Signature(NamedTuple):
    operator: Any
    name: str  # Without leading underscores.
    positional: tuple[str, ...]
    changed: tuple[str, ...]
    results: int
    gives_view: bool
    gives_object: bool  # Such as packed weights, or a collective's work.
    changes_shape: bool  # In place, and no values.
    is_pointwise: bool
    is_composite: bool
    tracks_views: bool  # Autograd has noted its views and changes before a subclass sees it.

    def call(self, arguments: dict[str, Any]) -> Any:
        rest = dict(arguments)
        args = [rest.pop(name) for name in self.positional if name in rest]
        return self.operator(*args, **rest)


@functools.cache
def signature_of(operator: Any) -> Signature:
    schema, tags = operator._schema, operator.tags
    name = schema.name.partition("::")[2].lstrip("_")
    changed = [
        each.name
        for each in schema.arguments
        if (each.alias_info and each.alias_info.is_write)
        or each.name in _RUNNING_STATISTICS
        or (operator.namespace == "c10d" and name.endswith("_") and "Tensor" in str(each.type))
    ]
    return Signature(
        operator,
        name,
        positional=tuple(each.name for each in schema.arguments if not each.kwarg_only),
        changed=tuple(changed),
        results=len(schema.returns),
        gives_view=operator.is_view or name in ("unsafe_view", "unsafe_split"),
        gives_object=any(each.type.kind() == "ClassType" for each in schema.returns),
        changes_shape=torch.Tag.inplace_view in tags,
        is_pointwise=torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags,
        is_composite=torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE),
        tracks_views=torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _VIEWS),
    )


def decompose(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that is made of others, as arrive under inference_mode, or NotImplemented."""
    signature = signature_of(operator)
    if not signature.is_composite:
        return NotImplemented
    if any(isinstance(each, torch.Tensor) and each.is_nested for each in args):
        return NotImplemented  # It has kernels of its own.
    # matmul chooses its kernel by whether a view's base requires grad, so views must be tracked.
    with torch._C._SetExcludeDispatchKeyGuard(_VIEWS, signature.tracks_views):
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transforming() -> bool:
    """Within torch.func's transforms, or forward-mode differentiation."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active()


def is_checkpointing_selectively() -> bool:
    """Then a repeated pass is given the first one's results, operator by operator."""
    modes = _get_current_dispatch_mode_stack()
    return any(type(each).__module__ == "torch.utils.checkpoint" for each in modes)


def is_making_graph() -> bool:
    """Within make_fx, which records what a subclass does and not what it was asked."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_batched(gradient: torch.Tensor) -> bool:
    """Whether it stands for several, as with is_grads_batched or a vectorized Jacobian."""
    return is_transforming() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def will_run(node: Any) -> bool:
    """In this backward pass, which may be for some inputs only. The node is not a leaf's."""
    return bool(torch._C._will_engine_execute_node(node))


def after_backward(action: Callable[[], None]) -> None:
    """From a hook. backward() raises what the action does."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch has a kernel for any product of matrices in this 16-bit dtype."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    is_supported = getattr(torch.ops.mkldnn, name, None)
    return bool(is_supported and is_supported())


def split_foreach(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a foreach operator a tensor at a time, or give NotImplemented."""
    kind, _, name = signature_of(operator).name.partition("_")
    if kind != "foreach" or name.rstrip("_") not in _SPLITTABLE or "out" in kwargs:
        return NotImplemented
    if len({len(each) for each in args if isinstance(each, list | tuple)}) > 1:
        return NotImplemented
    if name == "norm" and len(args) > 2:
        args, kwargs = args[:2], {"dtype": args[2]}
    single = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
    results = [
        single(*(each[at] if isinstance(each, list | tuple) else each for each in args), **kwargs)
        for at in range(len(args[0]))
    ]
    return None if name.endswith("_") else results


def wait_for_collective(signature: Signature, result: Any) -> None:
    """torch.distributed's operators return before their tensors are filled."""
    work = result[-1] if isinstance(result, tuple) else result
    if signature.operator.namespace == "c10d" and signature.changed and work is not None:
        torch.distributed.Work.unbox(work).wait()
