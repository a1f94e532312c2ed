"""Any module gives the same results when it is streamed."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
from support import require

torch = require("torch")

from stream_support import Language, layers, saved, size_of, streamed, twins  # noqa: E402
from torch import nn  # noqa: E402

import tensorferry.torch as ft  # noqa: E402

MODES = {"grad": nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.ModuleList(nn.MultiheadAttention(64, 4, batch_first=True) for _ in range(8))

    def forward(self, x):
        for at, attention in enumerate(self.all):
            other = x if at % 2 else x.flip(1)
            x = attention(x, other, other, need_weights=False)[0].contiguous()
        return x


class Encoder(nn.Module):
    def __init__(self, count=6, is_masked=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder, self.is_masked = nn.TransformerEncoder(layer, count), is_masked

    def forward(self, x):
        mask = torch.arange(5) >= torch.tensor([[5], [3]]) if self.is_masked else None
        return self.encoder(x, src_key_padding_mask=mask)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, num_layers=4, batch_first=True)
        self.gru = nn.GRU(64, 64, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)) for _ in range(10)]
        self.blocks = nn.Sequential(*(layer for block in blocks for layer in block))
        self.last = nn.Conv2d(32, 32, 1)
        for _, norm in blocks:
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.last(self.blocks(x.view(1, 32, 4, 5)))


def parametrized():
    norms = nn.utils.parametrizations
    model = nn.Sequential(*(norms.weight_norm(nn.Linear(64, 64)) for _ in range(20)))
    return model.append(nn.LayerNorm(64)).append(nn.PReLU())


class Irregular(nn.Module):
    """It skips a layer, repeats one, and uses its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        self.all = nn.ModuleList(nn.Linear(64, 64) for _ in range(24))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.positions = nn.Parameter(torch.randn(1, 32, 64))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.codes = nn.Parameter(torch.arange(64), requires_grad=False)

    def forward(self, x):
        x = (x + self.positions[:, :5] + self.nothing.sum())[..., self.codes.flip(0)]
        for at in (7, 3, 3, *range(8, 24), 3):
            x = self.all[at](x).tanh()
        first, second = self.all[0].weight, self.all[1].weight
        x = x.transpose(0, 1) @ first.T + torch.einsum("btd,ed->tbe", x, second)
        x = self.all[2](x.transpose(0, 1)) @ torch.cat([first[:32], second[32:]])
        return x * self.scale + self.all[4].weight.double().mul_(2)[:5].float()


MODULES = {
    "attention": Attention,
    "encoder": Encoder,
    "masked encoder": partial(Encoder, is_masked=True),
    "recurrent": Recurrent,
    "convolutions": Convolutions,
    "parametrized": parametrized,
    "irregular": Irregular,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_the_same_bits_in_a_quarter_of_its_size(tmp_path, name):
    resident, model = twins(MODULES[name], tmp_path)
    assert all(isinstance(p, ft.DiskTensor) for p in model.parameters() if p.numel())
    for mode in [*MODES.values(), *MODES.values()]:
        x = torch.randn(2, 5, 64)
        with mode():
            assert torch.equal(model(x), resident(x)), mode


def test_an_encoder_layer_that_is_over_the_limit_is_not_fused(tmp_path):
    resident, model = twins(partial(Encoder, 2), tmp_path, share=0.3)
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        torch.testing.assert_close(model(x), resident(x))


def test_batch_norm_keeps_its_statistics_in_training(tmp_path):
    resident, model = twins(Convolutions, tmp_path)
    x = torch.randn(2, 5, 64)
    assert torch.equal(model.train()(x), resident.train()(x))
    for ours, theirs in zip(model.buffers(), resident.buffers(), strict=True):
        assert type(ours) is torch.Tensor and torch.equal(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_output_layer_over_the_limit_is_worked_in_pieces(tmp_path, dtype):
    resident, model = twins(Language, tmp_path, dtype=dtype)
    assert model.head.weight is model.embedding.weight
    tokens = torch.tensor([[0, 4098, 7, 8, 7]])
    for mode in MODES.values():
        with mode():
            torch.testing.assert_close(model(tokens), resident(tokens))


@pytest.mark.filterwarnings("ignore:.*bytes of a DiskTensor into memory")
@pytest.mark.parametrize("limit", [f"{each}K" for each in range(252, 292, 4)])
def test_a_weight_that_fits_only_without_its_bias_is_worked_in_pieces(tmp_path, limit):
    make = partial(layers, 2)  # Of 256 KiB each.
    resident, path = saved(make, tmp_path)
    model, x = streamed(make, path, limit, swap_dir=tmp_path), torch.ones(3, 256)
    for each in 2 * [model, resident]:
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.001, foreach=False).step()
    torch.testing.assert_close(model(x), resident(x))


PRODUCTS = {
    "x @ w": lambda w, b: torch.ones(3, 4099) @ w,
    "w @ x": lambda w, b: w @ torch.ones(128, 3),
    "w.T @ x": lambda w, b: w.T @ torch.ones(4099, 3),
    "w @ vector": lambda w, b: w @ torch.ones(128),
    "vector @ w": lambda w, b: torch.ones(4099) @ w,
    "addmv": lambda w, b: torch.addmv(b, w, torch.ones(128), beta=2),
    "addmm": lambda w, b: torch.addmm(b[:128], torch.ones(3, 4099), w, beta=2, alpha=3),
    "batched": lambda w, b: torch.ones(2, 3, 128).transpose(0, 1) @ w.detach().T,
    "slice": lambda w, b: torch.ones(3, 128) @ w[5:4000].T,
    "columns": lambda w, b: torch.ones(3, 64) @ w[:, 64:].T,
    "rows": lambda w, b: w[torch.tensor([[-1, 3], [3, 4]])] + w.index_select(0, torch.tensor([9])),
    "no rows": lambda w, b: w[torch.tensor([], dtype=torch.long)],
    "bag": lambda w, b: nn.functional.embedding_bag(torch.tensor([[9, 2, 40]]), w, padding_idx=9),
    "norm": lambda w, b: w.norm(),
}


def test_what_can_be_done_to_a_weight_over_the_limit(tmp_path):
    resident, model = twins(Language, tmp_path)
    for name, product in PRODUCTS.items():
        found, expected = (product(each.head.weight, each.head.bias) for each in (model, resident))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, msg=name)
    with pytest.raises(IndexError, match="out of range"):
        model(torch.tensor([4099]))
    with pytest.raises(RuntimeError):
        torch.ones(3, 4100) @ model.head.weight


CHANGES = {
    "half": lambda model: model.half(),
    "there and back": lambda model: model.bfloat16().double(),
    "cpu": lambda model: model.to("cpu").cpu().float().requires_grad_(False),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_converted_model_is_still_streamed(tmp_path, change):
    resident, model = map(change, twins(Convolutions, tmp_path, share=0.5))
    x = torch.randn(2, 5, 64).to(resident.last.weight.dtype)
    for _ in range(2):
        assert torch.equal(model(x), resident(x))
    for ours, theirs in zip(model.parameters(), resident.parameters(), strict=True):
        assert isinstance(ours, ft.DiskTensor) and isinstance(ours, nn.Parameter)
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())


def test_autocast(tmp_path):
    resident, model = twins(layers, tmp_path)
    x = torch.randn(3, 256)
    for mode in MODES.values():
        with mode(), torch.autocast("cpu"):
            assert torch.equal(model(x), resident(x))


def test_threads_share_a_model(tmp_path):
    resident, model = twins(layers, tmp_path)
    inputs, outputs = torch.randn(3, 4, 2, 256), {}

    def run(at):
        outputs[at] = [model(x) for x in inputs[at]]

    threads = [threading.Thread(target=run, args=[at]) for at in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for at in range(3):
        assert all(map(torch.equal, outputs[at], map(resident, inputs[at])))


@pytest.mark.filterwarnings("error")
def test_it_is_saved_as_the_resident_model_is(tmp_path):
    resident, model = (each.half() for each in twins(Language, tmp_path))
    ft.save(model.state_dict(), tmp_path / "copy.pt")
    ft.save_model(model, tmp_path / "ours.safetensors")
    ft.save_model(resident, tmp_path / "theirs.safetensors")
    torch.testing.assert_close(
        torch.load(tmp_path / "copy.pt"), resident.state_dict(), rtol=0, atol=0
    )
    ours, theirs = (ft.load_file(tmp_path / f"{name}.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_an_edit_changes_that_model_and_not_its_copy_or_its_checkpoint(tmp_path):
    resident, model = twins(layers, tmp_path)
    before, x = (tmp_path / "model.safetensors").read_bytes(), torch.randn(2, 256)
    twin, expected = copy.deepcopy(model), model(x)
    with torch.no_grad():
        for each in (model, resident):
            each[3][0].weight[:7].mul_(2)
            each[5][0].bias.data = torch.ones(256)
    assert torch.equal(model(x), resident(x))
    assert torch.equal(twin(x), expected)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_model_that_fits_is_an_ordinary_one(tmp_path):
    resident, path = saved(Language, tmp_path)
    for limit in (size_of(resident), "auto"):
        model = streamed(Language, path, limit)
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert model.head.weight is model.embedding.weight
        assert torch.equal(model(torch.tensor([1])), resident(torch.tensor([1])))


def test_backward_raises_for_a_weight_that_wants_a_gradient(tmp_path):
    resident, model = twins(layers, tmp_path)
    x = torch.randn(2, 256, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"'15\.0\.\w+' is streamed"):
        model(x).sum().backward()
    model.requires_grad_(False)
    gradients = [torch.autograd.grad(each(x).sum(), x)[0] for each in (model, resident)]
    assert torch.equal(*gradients)
    model[0][0].weight.requires_grad_()
    with pytest.raises(RuntimeError, match=r"'0\.0\.weight' is streamed"):
        model(x).sum().backward()


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:torch.ao.quantization")
def test_packed_weights_keep_their_own_bias(tmp_path):
    both = twins(
        lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))),
        tmp_path,
        8,
        swap_dir=tmp_path,
    )
    expected, model = (torch.ao.quantization.quantize_dynamic(each, {nn.Linear}) for each in both)
    x = torch.linspace(-1, 1, 1024).view(2, 512)
    assert torch.equal(model(x), expected(x))
