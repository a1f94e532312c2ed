"""Helpers for the safetensors tests."""

import json
import os

import torch

from tensorferry._native import default_engine
from tensorferry.torch import save_file


def random_tensor(dtype, *shape, seed=0):
    """Any bit patterns at all, NaNs included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    limit = 2 if dtype is torch.bool else 256
    return (
        torch.randint(limit, (size,), generator=generator, dtype=torch.uint8)
        .view(dtype)
        .view(shape)
    )


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or torch.equal(bits(found[name]), bits(tensor)), name


def forge(header, data=b""):
    """The bytes of a file with any header, given as JSON or as what to encode as JSON."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset % os.path.getsize(path))[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset % os.path.getsize(path))


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return path


def save_shards(tensors, folder, count, metadata=None):
    """Deal the tensors out to shards, and give the index."""
    shards = [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    weight_map = {name: shards[at % count] for at, name in enumerate(tensors)}
    for shard in shards:
        held = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        save_file(held, folder / shard, metadata)
    return write_index(folder / "model.safetensors.index.json", weight_map)


def engine_count(field):
    return default_engine().stats()[field]
