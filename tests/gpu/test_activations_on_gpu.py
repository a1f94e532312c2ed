import pytest
import torch
from tensors import random_floats

from tensorferry._disk.store import Swap
from tensorferry.torch import offload_activations

SHAPE = (300, 500)


def test_saved_tensors_come_back_to_their_gpus(device, other_device, tmp_path):
    places = [device, other_device, torch.device("cpu")] * 2
    nodes = []
    with offload_activations(tmp_path, "2M"):
        for seed, place in enumerate(places):
            weight = torch.ones(1, device=place, requires_grad=True)
            nodes.append((weight * random_floats(*SHAPE, seed=seed).to(place).T[1:]).grad_fn)
    assert len(Swap(tmp_path, "2M").store) == 5
    for seed, node in reversed(list(enumerate(nodes))):
        back, expected = node._saved_other, random_floats(*SHAPE, seed=seed).T[1:]
        assert (back.device, back.stride()) == (places[seed], expected.stride())
        assert torch.equal(back.cpu(), expected)


def test_a_write_follows_the_stream_that_saved(device, tmp_path, copy_late):
    if device.type == "cpu":
        pytest.skip("the CPU has no streams")
    expected = random_floats(*SHAPE)
    source, late = expected.to(device), torch.zeros(SHAPE, device=device)
    weight = torch.ones(1, device=device, requires_grad=True)
    torch.cuda.synchronize(device)
    with offload_activations(tmp_path, "64K"):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            node = (weight * late).grad_fn
            copy_late(late, source)
        del late
    assert len(Swap(tmp_path, "2M").store) == 1
    assert torch.equal(node._saved_other.cpu(), expected)


def test_gradients_are_the_same(device, tmp_path):
    x = random_floats(*SHAPE).to(device).requires_grad_()

    def loss():
        y = x
        for _ in range(12):
            y = (y + 1).sin()
        return y.sum()

    with offload_activations(tmp_path, "2M"):
        offloaded = loss()
    assert torch.equal(*torch.autograd.grad(offloaded, x), *torch.autograd.grad(loss(), x))
