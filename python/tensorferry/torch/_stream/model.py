"""Giving a module its streamed weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..._disk.tensor import DiskTensor, view_of, wrap
from ..._disk.view import View, is_dense, memory_order
from ..._io.memory import PAGE
from ..._io.strides import dense_strides
from ..._types import AnyPath
from .attributes import Aliases
from .gradients import GradientSwap
from .large import recycle_gradients
from .lazy import LazyTensor, open_checkpoint
from .limits import resolve_limit
from .memory import MemoryScratch
from .operators import StreamedBacking
from .slots import Group, MismatchError, groups_in, listed, match, refuse_wrong_shape
from .sources import Source
from .supply import Supply
from .training import reserve, watch_for_new_parameters, watch_gradient
from .transfer import read_tensors
from .weights import Use, Weight
from .wrappers import watch_for_wrappers

_Module = TypeVar("_Module", bound=nn.Module)

_CONVOLUTIONS = nn.Conv1d, nn.ConvTranspose1d


def stream(
    module: _Module,
    checkpoint: AnyPath,
    *,
    memory_limit: int | str,
    device: str | int | torch.device = "cpu",
    swap_dir: AnyPath | Iterable[AnyPath] | None = None,
) -> _Module:
    """Run a module from its checkpoint, with at most `memory_limit` of its weights in memory.

    Build the module on the meta device. It is changed in place, and returned. The checkpoint is a
    safetensors file, a torch zip, a shard index, or a folder that holds one of them. To train its
    weights give `swap_dir`, where their changes and gradients go. The checkpoint is never written.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(checkpoint, str | bytes | os.PathLike):
        raise TypeError(f"checkpoint must be a path, not {type(checkpoint).__name__}")
    aliases = Aliases(module)
    with torch.inference_mode(False):
        tensors = match(module, open_checkpoint(checkpoint))
    attach(module, tensors, memory_limit=memory_limit, device=device, swap_dir=swap_dir)
    aliases.follow()
    return module


def attach(
    module: _Module,
    tensors: Mapping[str, Tensor],
    *,
    memory_limit: int | str,
    device: str | int | torch.device = "cpu",
    swap_dir: AnyPath | Iterable[AnyPath] | None = None,
) -> _Module:
    """For adapters. `tensors` come from open_checkpoint(), by the names that the module has.

    A slot that is not named keeps what it holds, which may be such a tensor too.
    """
    target = _resolve_device(device)
    limit = resolve_limit(memory_limit, target)
    groups = groups_in(module)
    given = [_given_for(group, tensors) for group in groups]
    if lacking := [g.name for g, each in zip(groups, given, strict=True) if each.is_meta]:
        raise MismatchError(
            f"the checkpoint lacks {listed(lacking)}, which the model has on the meta device; "
            "a buffer that is not saved must be made on a real device"
        )
    swap = None if swap_dir is None else GradientSwap(swap_dir, limit)
    fits = not swap and sum(each.nbytes for each in given) <= limit
    streamed: list[tuple[Group, Source]] = []
    loaded: list[tuple[Group, Source]] = []
    made: list[tuple[Group, Tensor]] = []
    with torch.inference_mode(False), torch.no_grad():
        for group, tensor in zip(groups, given, strict=True):
            if not isinstance(tensor, LazyTensor):
                made.append((group, tensor.to(target)))
                continue
            stays = fits or not isinstance(group.tensor, nn.Parameter) or not tensor.numel()
            source = tensor.source.permute(_order_of(group.tensor))
            (loaded if stays else streamed).append((group, source))
        values = read_tensors([source for _, source in loaded], target)
        made += [
            (group, each.as_strided(group.tensor.shape, _strides_of(group.tensor)).detach())
            for (group, _), each in zip(loaded, values, strict=True)
        ]
        if streamed:
            made += _on_disk(streamed, limit, sum(each.nbytes for _, each in made), target, swap)
            watch_for_wrappers()
            _keep_layers_apart(module, limit)
        for group, tensor in made:
            new = tensor if tensor is group.tensor else _like(group, tensor)
            if isinstance(new, nn.Parameter):
                watch_gradient(new, group.name, swap)
            group.replace(new)
    if swap:
        recycle_gradients(module)
        watch_for_new_parameters(module, swap)
    return module


def statistics(module: nn.Module) -> dict[str, int]:
    """Empty if none of it is streamed."""
    for parameter in module.parameters():
        if isinstance(parameter, DiskTensor):
            backing = view_of(parameter).storage.backing
            if isinstance(backing, StreamedBacking):
                return backing.supply.statistics()
    return {}


def _resolve_device(device: str | int | torch.device) -> torch.device:
    named = torch.device(device)
    if named.type not in ("cpu", "cuda"):
        raise ValueError(f"a model can be streamed to 'cpu' or 'cuda', not to {str(named)!r}")
    return torch.empty(0, device=named).device


def _given_for(group: Group, tensors: Mapping[str, Tensor]) -> Tensor:
    """Of a tied weight's names the last counts, as in load_state_dict."""
    for slot in reversed(group.slots):
        if slot.name in tensors:
            refuse_wrong_shape(slot.name, tensors[slot.name], group.tensor)
            return tensors[slot.name]
    return group.tensor


def _order_of(tensor: Tensor) -> list[int]:
    """The module's own layout is kept, such as channels_last."""
    return memory_order(tensor) if is_dense(tensor) else list(range(tensor.dim()))


def _strides_of(tensor: Tensor) -> Sequence[int]:
    return tensor.stride() if is_dense(tensor) else dense_strides(tensor.shape)


def _on_disk(
    streamed: Sequence[tuple[Group, Source]],
    limit: int,
    taken: int,
    device: torch.device,
    swap: GradientSwap | None,
) -> list[tuple[Group, Tensor]]:
    weights = [Weight(group.name, source, device, _use_of(group)) for group, source in streamed]
    trained = [source.nbytes for group, source in streamed if group.tensor.requires_grad]
    places = reserve(swap, trained) if swap else None
    supply = Supply(weights, limit, taken + (swap.most_behind if swap else 0), device)
    backing = StreamedBacking(supply, swap or MemoryScratch(limit), places)
    made: list[tuple[Group, Tensor]] = []
    for (group, source), weight in zip(streamed, weights, strict=True):
        storage, like = backing.storage_for(weight), group.tensor
        view = View.over(storage, source.dtype, like.shape, device, _strides_of(like))
        made.append((group, wrap(view)))
    return made


def _use_of(group: Group) -> Use:
    owners = [slot.owner for slot in group.slots]
    if all(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return Use.ROWS
    is_stack = group.tensor.dim() == 3 and len(group.tensor) > 1
    return Use.ROUTED if is_stack and not isinstance(owners[0], _CONVOLUTIONS) else Use.WHOLE


def _keep_layers_apart(module: nn.Module, limit: int) -> None:
    """torch's fused encoder layer takes all its weights at once, unless the layer has a hook."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            sizes = [parameter.nbytes for parameter in layer.parameters()]
            if sum(sizes) + len(sizes) * 3 * PAGE > limit:
                layer.register_forward_pre_hook(_do_nothing)


def _do_nothing(module: nn.Module, inputs: object) -> None:
    pass


def _like(group: Group, tensor: Tensor) -> Tensor:
    """A parameter or a buffer, as the group's tensor is, with its attributes."""
    old = group.tensor
    if not isinstance(old, nn.Parameter):
        return tensor
    can_learn = tensor.is_floating_point() or tensor.is_complex()
    parameter = nn.Parameter(tensor, can_learn and old.requires_grad)
    own = vars(nn.Parameter(old.detach(), False))  # What its class puts there.
    vars(parameter).update({name: each for name, each in vars(old).items() if name not in own})
    return parameter
