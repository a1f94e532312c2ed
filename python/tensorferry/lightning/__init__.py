"""A checkpoint plug-in for Lightning's Trainer and for Fabric."""

from ._checkpoint_io import CheckpointIO

__all__ = ["CheckpointIO"]
