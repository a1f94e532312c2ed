"""Tensors whose bytes are on disk.

From the bottom up: `access` says who may use bytes, `storage` and its backings (`store`, `file`)
hold them, `view` moves a tensor's share of them, `piecewise` and `operations` compute, and
`tensor` is the torch.Tensor subclass. `mapped` makes plain tensors that are backed by a file.
"""
