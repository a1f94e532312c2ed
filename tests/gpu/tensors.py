import torch

MIB = 1 << 20


def random_bytes(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def random_floats(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def as_bytes(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (
        torch.empty(plain.shape, dtype=plain.dtype)
        .copy_(plain)
        .view(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def assert_same(found, expected, device):
    """Two dicts hold the same tensors, and the first has them on this device."""
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        wanted = expected[name]
        assert (tensor.device, tensor.dtype, tensor.shape) == (device, wanted.dtype, wanted.shape)
        is_equal = as_bytes(tensor) == as_bytes(wanted)  # pytest takes minutes to show a difference
        assert is_equal, name
