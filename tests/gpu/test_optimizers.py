import pytest
import torch
from tensors import random_floats

import tensorferry.optim as ours

SHAPES = [(1200, 1000), (33,), (50, 70), ()]
OPTIMIZERS = {
    "AdamW": lambda params, folder: ours.AdamW(params, lr=0.1, swap_dir=folder, memory_limit="16M"),
    "offload": lambda params, folder: ours.offload(
        torch.optim.AdamW(params, lr=0.1), folder, "16M"
    ),
}


def parameters(devices):
    return [
        torch.nn.Parameter(random_floats(*shape).to(devices[i % len(devices)]))
        for i, shape in enumerate(SHAPES)
    ]


def step(optimizer, params, seed):
    for param in params:
        param.grad = random_floats(*param.shape, seed=seed).to(param.device)
    optimizer.step()


def assert_close(params, expected):
    for param, wanted in zip(params, expected, strict=True):
        torch.testing.assert_close(param.detach().cpu(), wanted.detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_steps_match_torchs_across_a_saved_state(device, other_device, tmp_path, make):
    expected, params = parameters(["cpu"]), parameters([device, other_device, "cpu"])
    reference, optimizer = torch.optim.AdamW(expected, lr=0.1), make(params, tmp_path)
    for seed in range(1, 5):
        step(reference, expected, seed)
        step(optimizer, params, seed)
        if seed == 2:
            optimizer.save_state(tmp_path / "state")
            optimizer = make(params, tmp_path)
            optimizer.load_state(tmp_path / "state")
    assert_close(params, expected)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_step_follows_the_current_stream(device, tmp_path, side_stream, copy_late, make):
    expected, params = parameters(["cpu"])[:1], parameters([device])[:1]
    reference, optimizer = torch.optim.AdamW(expected, lr=0.1), make(params, tmp_path)
    for seed in (1, 2):
        step(reference, expected, seed)
        gradient = expected[0].grad.to(device)
        params[0].grad = torch.zeros_like(gradient)
        copy_late(params[0].grad, gradient)
        optimizer.step()
    assert_close(params, expected)
