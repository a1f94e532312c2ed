"""Backward through a streamed model on a GPU, beside a resident model on the CPU."""

import copy
import threading
from functools import partial

import pytest
import torch
from stream_support import Language, layers, size_of, twins
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import tensorferry.torch as ft
from tensorferry._native import default_engine
from tensorferry.optim import AdamW, offload
from tensorferry.torch._stream import gpu as streamed_gpu
from tensorferry.torch._stream import open_checkpoint, statistics

X = torch.linspace(-1, 1, 768).view(3, 256)
TOKENS = torch.tensor([[0, 4098, 7, 8, 7]])


@pytest.fixture(autouse=True)
def small_host_tier(monkeypatch):
    """So that some weights are on the GPU, some on the host and some only on the drive."""
    monkeypatch.setattr(streamed_gpu, "spare_host_memory", lambda: 1200 << 10)


def assert_close(found, expected, rtol=1e-3):
    """By the norm of the difference, since a GPU sums in another order."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (torch.empty(each.shape).copy_(each.detach()) for each in (ours, theirs))
        assert (ours - theirs).norm() <= rtol * theirs.norm()


def gradients(model):
    return [each.grad for each in model.parameters() if each.requires_grad]


class Adapted(nn.Module):
    def __init__(self, base, device):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter((torch.randn(256, 4) / 16).to(device))
        self.up = nn.Parameter((torch.randn(4, 256) / 16).to(device))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def test_adapters_are_trained_and_nothing_is_written(tmp_path, device):
    pair = twins(partial(layers, 8), tmp_path, 0.5, device=device)
    written, adapters = default_engine().stats()["written_bytes"], []
    for base, place in zip(pair, ("cpu", device), strict=True):
        torch.manual_seed(0)
        model = nn.Sequential(*(Adapted(each, place) for each in base))
        adapters.append([each for each in model.parameters() if each.requires_grad])
        optimizer = torch.optim.SGD(adapters[-1], 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(X.to(place)).square().sum().backward()
            optimizer.step()
    assert_close(adapters[1], adapters[0])
    assert_close(*([each.grad for each in side] for side in reversed(adapters)))
    assert default_engine().stats()["written_bytes"] == written
    assert statistics(pair[1])["bytes_read"] <= 3 * 2 * size_of(pair[1])


OPTIMIZERS = {
    "AdamW": lambda weights, folder: AdamW(weights, eps=1e-3, swap_dir=folder),
    "int8": lambda weights, folder: AdamW(weights, eps=1e-3, swap_dir=folder, state_dtype="int8"),
    "offload": lambda weights, folder: offload(torch.optim.AdamW(weights, eps=1e-3), folder),
    "SGD": lambda weights, folder: torch.optim.SGD(weights, 0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_with_accumulation_and_clipping(tmp_path, device, side_stream, name):
    resident, model = twins(partial(layers, 8), tmp_path, 0.6, device=device, swap_dir=tmp_path)
    before, norms, threads = copy.deepcopy(resident), [], set()
    model[0][0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    for each, place in (model, device), (resident, "cpu"):
        optimizer = OPTIMIZERS[name](each.parameters(), tmp_path)
        for _ in range(3):
            optimizer.zero_grad()
            for x in (X, X * X):
                each(x.to(place)).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.3))
            optimizer.step()
    assert (threading.get_ident() in threads) == (device.type == "cpu")
    assert {(type(each), each.device) for each in gradients(model)} == {(ft.DiskTensor, device)}
    held = statistics(model)
    assert bool(held["host_bytes"]) == (device.type == "cuda")
    assert 256 << 10 < held["resident_bytes"] < size_of(model) - held["host_bytes"]
    assert norms[0].device == device and min(norms[3:]) > 0.3
    assert_close(norms[:3], norms[3:])
    assert_close(gradients(model), gradients(resident), 0.01)

    ft.save_model(model, tmp_path / "tuned.safetensors")
    tuned, start = ft.load_file(tmp_path / "tuned.safetensors"), before.state_dict()
    changes = ([end[k] - start[k] for k in start] for end in (tuned, resident.state_dict()))
    assert_close(*changes, 0.02)
    with torch.no_grad():
        assert_close([model(X.to(device))], [resident(X)])
        model.load_state_dict(open_checkpoint(tmp_path / "model.safetensors"))
        assert_close([model(X.to(device))], [before(X)])


@pytest.mark.parametrize("is_tied", [False, True])
def test_gradients_that_are_made_in_pieces(tmp_path, device, is_tied):
    make = partial(Language, is_tied)
    resident, model = twins(make, tmp_path, 0.2, device=device, swap_dir=tmp_path)
    norms = []
    for each, place in (model, device), (resident, "cpu"):
        for _ in range(2):
            each(TOKENS.to(place)).square().sum().backward()
        norms.append([nn.utils.clip_grad_norm_(each.parameters(), 0.1)])
    assert_close(*norms)
    assert_close(gradients(model), gradients(resident))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_offloaded_activations(tmp_path, device, reentrant):
    resident, model = twins(layers, tmp_path, device=device, swap_dir=tmp_path)
    for each, place in (model, device), (resident, "cpu"):
        x = X.repeat(100, 1).to(place).requires_grad_()
        with ft.offload_activations(tmp_path, "1M"):
            y = checkpoint_sequential(each, 4, x, reentrant, preserve_rng_state=False)
        y.square().sum().backward()
    assert_close(gradients(model), gradients(resident))


def test_autocast(tmp_path, device):
    make = partial(Language, False)
    resident, model = twins(make, tmp_path, 0.2, device=device, swap_dir=tmp_path)
    for each, place in (model, device), (resident, torch.device("cpu")):
        with torch.autocast(place.type, torch.float16):
            y = each(TOKENS.to(place))
        assert y.dtype == torch.float16
        y.float().square().sum().backward()
    assert_close(gradients(model), gradients(resident), 0.05)


@pytest.mark.parametrize("name", ["AdamW", "offload"])
def test_a_step_holds_no_lock_that_its_closure_needs(tmp_path, device, name):
    resident, model = twins(partial(layers, 4), tmp_path, 0.6, device=device, swap_dir=tmp_path)
    for each, place in (model, device), (resident, "cpu"):
        optimizer = OPTIMIZERS[name](each.parameters(), tmp_path)
        for _ in range(3):
            optimizer.step(lambda: each(X.to(place)).square().sum().backward())  # noqa: B023
    assert_close(model.parameters(), resident.parameters())


def test_unscaling_and_overflow(tmp_path, device):
    resident, model = twins(partial(layers, 8), tmp_path, device=device, swap_dir=tmp_path)
    scaler = torch.amp.GradScaler(device.type)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scaler.scale(model(X.to(device)).sum() * 1e38).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15

    optimizer.zero_grad(set_to_none=False)
    scaler.scale(model(X.to(device)).sum()).backward()
    scaler.unscale_(optimizer)
    resident(X).sum().backward()
    assert_close(gradients(model), gradients(resident))


def test_an_error_on_autograds_thread_leaves_the_model_usable(tmp_path, device):
    resident, model = twins(layers, tmp_path, device=device, swap_dir=tmp_path)
    with model[8][0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(X.to(device)).sum().backward()
    model.zero_grad()
    model(X.to(device)).sum().backward()
    resident(X).sum().backward()
    assert_close(gradients(model), gradients(resident))
