"""Less usual uses of autograd, on the layers whose backward a streamed model replaces."""

from functools import partial

import pytest
from support import require

torch = require("torch")

from stream_support import twins  # noqa: E402
from test_stream_training import Stack, needs_grouped_mm  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tensorferry.torch._stream import widening  # noqa: E402
from tensorferry.torch._stream.gradients import GradientSwap  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script`", "ignore:The PyTorch API of nested tensors"
)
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


class Tagged(torch.Tensor):
    pass


def repeated(layer, x):
    """Each of these passes has __torch_function__ off while checkpointing repeats the layer."""
    x = x.clone().requires_grad_(x.is_floating_point())
    loss = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False).sum()
    (first,) = torch.autograd.grad(loss, layer.weight, retain_graph=True)
    loss.as_subclass(Tagged).backward()
    return first + 0, layer.weight.grad + 0, x.grad


def repeated_outside_forward_mode(layer, x):
    with forward_ad.dual_level():
        loss = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False).sum()
    loss.backward()
    return layer.weight.grad + 0


def repeated_selectively(layer, x):
    kept = [torch.ops.aten.t.default, torch.ops.aten.addmm.default]
    contexts = partial(create_selective_checkpoint_contexts, kept)
    x = x.clone().requires_grad_()
    output = checkpoint(
        lambda x: layer(layer(x).sin()), x, use_reentrant=False, context_fn=contexts
    )
    return [each + 0 for each in torch.autograd.grad(output.sum(), [x, layer.weight])]


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


def stopped(layer, x):
    Stop.apply(layer(x)).sum().backward()
    return layer.weight.grad


def work_for_the_input_alone(layer, x):
    x = x.clone().requires_grad_()
    loss = layer(x).square().sum()
    with pytest.MonkeyPatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr(GradientSwap, "build", None)
        torch.autograd.grad(loss, x)
    return counter.get_total_flops()


def inferred(layer, x):
    with torch.inference_mode(), torch.enable_grad():
        return layer(layer(x))


def tied_anew(layer, x):
    layer.weight = nn.Parameter(layer.weight)
    return gradients(layer, x)


USES = {
    "checkpoint": repeated,
    "checkpoint, strided": lambda layer, x: repeated(layer, x.transpose(0, 1)),
    "checkpoint, forward mode": repeated_outside_forward_mode,
    "checkpoint, selective": repeated_selectively,
    "stopped": stopped,
    "input alone": work_for_the_input_alone,
    "inference": inferred,
    "new parameter": tied_anew,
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


@pytest.mark.parametrize("use", USES)
def test_a_whole_gradient_has_the_resident_bits(tmp_path, use):
    compare_linear(USES[use], tmp_path, ROOMY, torch.bfloat16, rtol=0, atol=0)


INPUTS = {
    "batches": lambda x: x,
    "rows": lambda x: x[0],
    "vector": lambda x: x[0, 0],
    "last row": lambda x: x[:1, -1:],
    "column": lambda x: x[0, 0].view(-1, 1).T,
    "columns": lambda x: x[0].T.contiguous().T,
    "strided": lambda x: x.transpose(0, 1),
    "expanded": lambda x: x[:1].expand(4, -1, -1),
}
BIASES = {
    "own": lambda bias: bias,
    "none": lambda bias: None,
    "one": lambda bias: bias[:1],
    "strided": lambda bias: bias.repeat(2)[::2],
    "expanded": lambda bias: bias[:1].expand(WIDTH),
}


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_layout_gives_the_resident_bits(tmp_path, dtype, is_cast):
    def run(layer, x, arrange, take_bias):
        x = x.clone().requires_grad_()
        with torch.autocast("cpu", enabled=is_cast):
            inputs, bias = arrange(x), take_bias(layer.bias)
            one, other = (nn.functional.linear(inputs, layer.weight, bias) for _ in range(2))
        loss = one.sin().sum() + other.square().sum()
        found = torch.autograd.grad(loss, [x, *layer.parameters()], allow_unused=True)
        return one, one.stride(), found

    def use(layer, x):
        return {(a, b): run(layer, x, INPUTS[a], BIASES[b]) for a in INPUTS for b in BIASES}

    compare_linear(use, tmp_path, ROOMY, dtype, rtol=0, atol=0)


@pytest.mark.parametrize("share", [ROOMY, TIGHT])
def test_a_subclass_of_tensor_keeps_its_type(tmp_path, share):
    def use(layer, x):
        x = x.as_subclass(Tagged)
        assert type(layer(x)) is type(x @ layer.weight) is type(layer.weight[0] + x) is Tagged
        return gradients(layer, x)

    compare_linear(use, tmp_path, share, torch.float64)


def test_an_encoder_that_can_be_trained_still_runs_fused(tmp_path):
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 1).eval()

    @torch.no_grad()
    def use(encoder, x):
        result = encoder(x, src_key_padding_mask=torch.tensor([[False, False, True]]))
        assert not result[0, 2].any()  # Only the fused kernel leaves padding out.
        return result

    compare(use, make, tmp_path, ROOMY, torch.float32, torch.randn(1, 3, 256), rtol=0, atol=0)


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


@pytest.mark.parametrize("use", [twice_by_the_weight, batched, repeated, stopped, hooked])
def test_a_large_embedding_works_as_a_resident_one(tmp_path, use):
    make = partial(nn.Embedding, WIDTH, WIDTH, padding_idx=2)
    compare(use, make, tmp_path, TIGHT, torch.float32, torch.tensor([[1, 2, 900, 1]]))


class Routed(Stack):
    weight = property(lambda self: self.stack)

    def forward(self, x):
        return super().forward(x, torch.tensor([0, 2, 2, 3]))


def compare_stack(use, folder, is_transposed=True, dtype=torch.float32):
    x = torch.linspace(-1, 1, 2048, dtype=dtype).view(4, 512)
    make = partial(Routed, is_transposed, (4, 512, 512))
    compare(use, make, folder, TIGHT, dtype, x, rtol=1e-3, atol=1e-2)


@needs_grouped_mm
@pytest.mark.parametrize("use", [penalty, batched, repeated, stopped, work_for_the_input_alone])
def test_a_large_stack_of_experts_works_as_a_resident_one(tmp_path, use):
    compare_stack(use, tmp_path)


@needs_grouped_mm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast_leaves_a_stacks_gradient_alone(tmp_path, create_graph, is_transposed, dtype):
    def use(layer, x):
        x = x.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(x).sin().sum()
            found = torch.autograd.grad(loss, [x, layer.stack], create_graph=create_graph)
        return [each * 20 for each in found]  # Then rounding to bfloat16 would show.

    compare_stack(use, tmp_path, is_transposed, dtype)


@needs_grouped_mm
def test_a_stacks_gradient_passes_through_its_transpose(tmp_path):
    def use(layer, x):
        matrices, ends = layer.stack.transpose(1, 2), torch.tensor([1, 1, 3, 4], dtype=torch.int32)
        matrices.register_hook(lambda gradient: gradient * 3)
        product = partial(nn.functional.grouped_mm, offs=ends)
        loss = product(product(x, matrices).sin(), matrices).cos().sum()
        (alone,) = torch.autograd.grad(loss, matrices, retain_graph=True)
        matrices.register_hook(lambda gradient: -gradient)
        matrices.retain_grad()
        loss.backward()
        return alone + 0, matrices.grad + 0, layer.stack.grad + 0

    compare_stack(use, tmp_path)


@pytest.mark.parametrize("share", [ROOMY, TIGHT])
def test_make_fx_is_refused_and_harms_nothing(tmp_path, share):
    resident, model = twins(partial(nn.Linear, WIDTH, WIDTH), tmp_path, share, swap_dir=tmp_path)
    x = torch.randn(3, WIDTH)
    with pytest.raises(RuntimeError, match="make_fx can't trace a streamed model"):
        make_fx(model)(x)
    torch.testing.assert_close(gradients(model, x), gradients(resident, x))


def test_compiled_code_may_detach_a_weight(tmp_path):
    def use(layer, x):
        return torch.compile(lambda x: x @ layer.weight.detach(), backend="eager")(x)

    compare_linear(use, tmp_path, ROOMY, torch.float32)


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_large_weights_layer_saves_what_torch_does(tmp_path, is_cast):
    def saved(layer, x, bias):
        seen = []
        hooks = torch.autograd.graph.saved_tensors_hooks(seen.append, lambda nothing: None)
        with hooks, torch.autocast("cpu", enabled=is_cast):
            nn.functional.linear(x, layer.weight, bias)
        return [(*each.shape, each.itemsize) for each in seen]

    def use(layer, x):
        both = x, x.clone().requires_grad_()
        inputs = [arrange(each) for arrange in INPUTS.values() for each in both]
        biases = [take(layer.bias) for take in BIASES.values()]
        return [saved(layer, each, bias) for each in inputs for bias in biases]

    compare_linear(use, tmp_path, TIGHT, torch.float32)


def test_autocast_around_backward_alone_gives_the_resident_bits(tmp_path):
    def use(layer, x):
        loss = layer(x).sin().sum()
        with torch.autocast("cpu"):
            loss.backward()
        return layer.weight.grad + 0

    compare_linear(use, tmp_path, ROOMY, torch.float32, rtol=0, atol=0)
