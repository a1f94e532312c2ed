"""The calls of other libraries that the switch serves. Python's start-up imports this.

safetensors' other file calls are built on these, and so follow.
"""

COMPILER = "torch._dynamo"  # Until this module is imported, nothing is being compiled.
ORIGINALS: dict[str, object] = {}  # What the switch first found, by names such as "torch.save".

_LIGHTNING = {
    "_atomic_save": ("lightning_calls.save", ("checkpoint", "filepath")),
    "_load": ("lightning_calls.load", ("path_or_url", "map_location", "weights_only")),
}

# Packages, and the module of ENTRY_POINTS that each imports unless a release has moved it.
HOLDERS = {
    "torch.distributed.checkpoint": "torch.distributed.checkpoint._storage_utils",
    "lightning.fabric": "lightning.fabric.utilities.cloud_io",
    "lightning_fabric": "lightning_fabric.utilities.cloud_io",
}

# By module and name: the route in _switch that serves it, and its first parameters.
ENTRY_POINTS: dict[str, dict[str, tuple[str, tuple[str, ...]]]] = {
    "torch.serialization": {
        "save": ("torch_calls.save", ("obj", "f", "pickle_module", "pickle_protocol")),
        "load": ("torch_calls.load", ("f", "map_location", "pickle_module")),
    },
    "torch.distributed.checkpoint._storage_utils": {
        "_storage_setup": ("dcp_storage.choose", ("storage", "checkpoint_id", "reader")),
    },
    "safetensors": {"safe_open": ("safetensors_loads.safe_open", ("filename", "framework"))},
    "safetensors.torch": {
        "save_file": ("safetensors_saves.save_tensors", ("tensors", "filename", "metadata")),
        "load": ("safetensors_bytes.load", ("data",)),
    },
    "safetensors.numpy": {
        "save_file": ("safetensors_saves.save_arrays", ("tensor_dict", "filename", "metadata")),
        "load": ("safetensors_bytes.load", ("data",)),
    },
    "transformers.trainer": {
        "Trainer._save_optimizer_and_scheduler": (
            "trainer_calls.save_optimizer",
            ("self", "output_dir"),
        ),
    },
    "lightning.fabric.utilities.cloud_io": _LIGHTNING,
    "lightning_fabric.utilities.cloud_io": _LIGHTNING,
}
