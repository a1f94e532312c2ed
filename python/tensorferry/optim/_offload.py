"""Any per-parameter torch optimizer, with its state on disk."""

offload = None
