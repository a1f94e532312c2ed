"""Helpers for the tests of torch's zip format and of DCP."""

import os
from pathlib import Path

import torch
from support import memory_status

from tensorferry._native import default_engine

DATA = Path(__file__).parents[1] / "data"


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sample_state():
    """What the files in data/ hold."""
    weight = torch.arange(15.0).view(3, 5)
    return {"weight": weight, "half": weight.T.bfloat16(), "scalar": torch.tensor(7), "step": 3}


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key, value in expected.items():
            assert_equal(found[key], value)
    elif isinstance(expected, torch.Tensor):
        assert (type(found), found.dtype) == (type(expected), expected.dtype)
        assert (found.layout, found.shape) == (expected.layout, expected.shape)
        if expected.is_sparse:
            found, expected = found.to_dense(), expected.to_dense()
        elif expected.dtype.itemsize == 1 and not expected.is_quantized:
            found, expected = found.view(torch.uint8), expected.view(torch.uint8)
        assert torch.equal(found, expected)
    else:
        assert found == expected


def flip_bit_in(path, tensor):
    """Damage the middle of the place where a file holds a contiguous tensor."""
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + tensor.nbytes // 2] ^= 4
    path.write_bytes(data)


def drop_cache(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


def growth_of(field, call):
    before = default_engine().stats()[field]
    call()
    return default_engine().stats()[field] - before


def peak_growth(call):
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    call()
    return memory_status("VmHWM") - before


class RunsCode:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)
