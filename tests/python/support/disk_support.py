"""DiskTensors made from plain tensors, with no optimizer."""

import torch

from tensorferry._disk import operations, store, tensor, view


def on_disk(values, swap):
    """With the same strides, which must be dense."""
    storage = swap.allocate(values.nbytes)
    made = view.View.over(storage, values.dtype, values.shape, values.device, values.stride())
    view.copy([(made, values)])
    return tensor.wrap(made)


def in_memory(values):
    return torch.empty_like(values).copy_(values)


def use_tiny_pieces(monkeypatch):
    """So that small tensors span many pieces and chunks, whose edges don't meet."""
    monkeypatch.setattr(view, "PIECE_BYTES", 256)
    monkeypatch.setattr(view, "_LARGEST_BATCH", 512)
    monkeypatch.setattr(store, "CHUNK_BYTES", 384)
    monkeypatch.setattr(store, "_LARGEST_PADDED", 64)
    monkeypatch.setattr(operations, "SMALLEST_PIECEWISE", 64)
