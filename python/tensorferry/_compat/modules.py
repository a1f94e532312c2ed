"""The insides of torch.nn.Module."""

from typing import Any

from torch.nn import Module

# fully_shard calls this with the parameters that it has chosen, before it changes any.
FULLY_SHARD_STEP = "torch.distributed.fsdp._fully_shard._fsdp_init", "_move_states_to_device"


def tables_of(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers, by name."""
    return module._parameters, module._buffers


def may_customize_loading(module: Module) -> bool:
    """Whether it has state dict hooks or a loader of its own. True if that can't be told."""
    try:
        return bool(
            module._load_state_dict_pre_hooks
            or module._state_dict_hooks
            or not type(module)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        )
    except AttributeError:
        return True


def is_extra_state(name: str) -> bool:
    """Whether this key of a state dict goes to set_extra_state()."""
    return name.endswith("_extra_state")


def is_computed_by_hook(module: Module, attribute: str) -> bool:
    """Whether weight_norm, spectral_norm or prune makes it from a parameter before each call."""
    return any(attribute + suffix in module._parameters for suffix in ("_v", "_orig"))
