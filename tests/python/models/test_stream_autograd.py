"""Less usual uses of autograd, on the layers whose backward a streamed model replaces."""

from functools import partial

import pytest
from support import require

torch = require("torch")

from stream_support import twins  # noqa: E402
from test_stream_training import Stack, needs_grouped_mm  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import CheckpointError, checkpoint  # noqa: E402

from tensorferry.torch._stream import widening  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")
WIDTH = 1024
ROOMY, TIGHT = 8, 0.5  # The limit, as a share of the layer. The second makes gradients in pieces.


@pytest.fixture(autouse=True)
def no_widening(monkeypatch):
    monkeypatch.setattr(widening, "cpu_multiplies", lambda dtype: True)


def gradients(layer, x):
    layer(x).abs().sum().backward()
    return [each.grad + 0 for each in layer.parameters()]


def penalty(layer, x):
    x = x.clone().requires_grad_()
    first = torch.autograd.grad(layer(x).square().sum(), [x, layer.weight], create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), x)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


def batched(layer, x):
    output = layer(x)
    both = torch.stack([output, -output]).detach()
    return torch.autograd.grad(output, layer.weight, both, is_grads_batched=True)


def hooked(layer, x):
    output = layer(x)
    output.register_hook(lambda gradient: gradient * 3)
    return torch.autograd.grad(output.relu_().sum(), layer.weight)[0] + 0


def after_a_step(layer, x):
    loss = layer(x).sum()
    with torch.no_grad():
        layer.weight.mul_(2)
    return torch.autograd.grad(loss, layer.weight)[0] + 0


USES = {
    "hook": lambda layer, x: hooked(layer, x[0]),
    "after a step": after_a_step,
    "plain": gradients,
    "vector": lambda layer, x: gradients(layer, x[0, 0]),
    "empty": lambda layer, x: gradients(layer, x[:0]),
    "sparse": lambda layer, x: gradients(layer, x[0].to_sparse()),
    "twice": penalty,
    "forward mode": tangent,
    "batched": batched,
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "func.grad": lambda layer, x: torch.func.grad(lambda x: layer(x).abs().sum())(x),
}


def compare(use, make, folder, share, dtype, x, **tolerance):
    resident, model = twins(make, folder, share, dtype, swap_dir=folder)
    torch.testing.assert_close(use(model, x), use(resident, x), **tolerance)


def compare_linear(use, folder, share, dtype, **tolerance):
    x = torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0), dtype=dtype)
    compare(use, partial(nn.Linear, WIDTH, WIDTH), folder, share, dtype, x, **tolerance)


@pytest.mark.parametrize("use", [*USES, "strided"])
def test_a_whole_gradient_has_the_resident_bits(tmp_path, use):
    use = USES.get(use, lambda layer, x: [layer(x.transpose(0, 1)), gradients(layer, x)])
    compare_linear(use, tmp_path, ROOMY, torch.bfloat16, rtol=0, atol=0)


@pytest.mark.parametrize("use", USES)
def test_a_large_weight_works_as_a_resident_one(tmp_path, use):
    compare_linear(USES[use], tmp_path, TIGHT, torch.float64)


@pytest.mark.parametrize("use", USES)
def test_a_widened_weight_works_as_a_resident_one(tmp_path, monkeypatch, use):
    monkeypatch.setattr(widening, "cpu_multiplies", lambda dtype: False)
    compare_linear(USES[use], tmp_path, ROOMY, torch.bfloat16, rtol=0.03, atol=0.03)


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_large_complex_weight_has_conjugates_in_its_gradient(tmp_path):
    compare_linear(gradients, tmp_path, TIGHT, torch.complex64, rtol=1e-4, atol=1e-4)


def test_a_second_derivative_goes_through_the_cast_of_autocast(tmp_path):
    resident, model = twins(partial(nn.Linear, WIDTH, WIDTH), tmp_path, TIGHT, swap_dir=tmp_path)
    x = torch.randn(3, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        (ours,), (theirs,) = penalty(model, x), penalty(resident, x)
    assert (ours - theirs).norm() < theirs.norm() / 50


def twice_by_the_weight(layer, ids):
    (first,) = torch.autograd.grad(layer(ids).pow(3).sum(), layer.weight, create_graph=True)
    return torch.autograd.grad(first.square().sum(), layer.weight)[0] + 0


@pytest.mark.parametrize("use", [twice_by_the_weight, batched])
def test_a_large_embedding_works_as_a_resident_one(tmp_path, use):
    make = partial(nn.Embedding, WIDTH, WIDTH, padding_idx=2)
    compare(use, make, tmp_path, TIGHT, torch.float32, torch.tensor([[1, 2, 900, 1]]))


class Routed(Stack):
    weight = property(lambda self: self.stack)

    def forward(self, x):
        return super().forward(x, torch.tensor([0, 2, 2, 3]))


@needs_grouped_mm
@pytest.mark.parametrize("use", [penalty, batched])
def test_a_large_stack_of_experts_works_as_a_resident_one(tmp_path, use):
    x = torch.linspace(-1, 1, 2048).view(4, 512)
    make = partial(Routed, True, (4, 512, 512))
    compare(use, make, tmp_path, TIGHT, torch.float32, x, rtol=1e-3, atol=1e-2)


def test_checkpointing_raises_if_only_one_pass_is_left_to_torch(tmp_path):
    _, model = twins(partial(nn.Linear, WIDTH, WIDTH), tmp_path, TIGHT, swap_dir=tmp_path)
    x = torch.ones(3, WIDTH, requires_grad=True)
    with forward_ad.dual_level():
        output = checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False)
    with pytest.raises(CheckpointError):
        output.sum().backward()
