"""Ways in which a streamed model could give wrong values, or keep memory, with no error."""

import gc
import weakref

import pytest
from support import require

torch = require("torch")

from stream_support import Experts, layers, saved, streamed, twins  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

import tensorferry as ferry  # noqa: E402
import tensorferry.torch as ft  # noqa: E402
from tensorferry._disk.tensor import view_of  # noqa: E402
from tensorferry.torch._stream import open_checkpoint, read  # noqa: E402

X = torch.ones(2, 256)


def flip_a_bit(path, values):
    data = bytearray(path.read_bytes())
    data[data.index(values.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)


def wide():
    return nn.Linear(256, 4096)


def after_a_slice(model, folder):
    model.weight[:301].cumsum(0)
    model(X)


def in_overlapping_slices(model, folder):
    for start in reversed(range(0, 4096, 300)):
        model.weight[start : start + 400].cumsum(0)


def saved_transposed(model, folder):
    ft.save_file({"weight": model.weight.t()}, folder / "copy.safetensors")


@pytest.mark.parametrize("read_all", [after_a_slice, in_overlapping_slices, saved_transposed])
def test_a_tensor_is_checked_however_its_pieces_fall(tmp_path, read_all):
    resident, path = saved(wide, tmp_path)
    sound = streamed(wide, path, "1M")
    read_all(sound, tmp_path)
    torch.testing.assert_close(sound(X), resident(X))
    flip_a_bit(path, resident.weight[4000])
    with pytest.raises(ferry.ChecksumError, match="'weight'"):
        read_all(streamed(wide, path, "1M"), tmp_path)


def test_pieces_that_do_not_overlap_are_checked_without_another_read(tmp_path, monkeypatch):
    resident, path = saved(wide, tmp_path)
    flip_a_bit(path, resident.weight[0])
    monkeypatch.delattr("tensorferry.torch._stream.blocks.checksum_ranges")
    with pytest.raises(ferry.ChecksumError, match="'weight'"):
        streamed(wide, path, "1M")(X)


def test_a_resident_expert_is_refused_once_its_stack_is_known_to_be_damaged(tmp_path):
    resident, path = saved(Experts, tmp_path)
    flip_a_bit(path, resident.stacks[1][3])
    model, inputs = streamed(Experts, path, "3M"), (torch.ones(1, 128), torch.tensor([3]))
    model(*inputs)
    with pytest.raises(ferry.ChecksumError, match=r"stacks\.1"):
        ft.save(model.state_dict(), tmp_path / "copy.pt")
    with pytest.raises(ferry.ChecksumError, match=r"stacks\.1"):
        model(*inputs)


def test_a_sparse_tensor_made_of_a_weight_outlasts_the_buffers(tmp_path):
    resident, model = twins(layers, tmp_path)
    places = torch.arange(256 * 256)[None]
    made = [
        torch.sparse_coo_tensor(places, layer[0].weight.view(-1), check_invariants=True)
        for layer in model
    ]
    for sparse, layer in zip(made, resident, strict=True):
        assert torch.equal(sparse.to_dense(), layer[0].weight.view(-1))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers(8)
        self.weights = {"all": [(layer[0].weight, layer[0].bias) for layer in self.layers]}

    def forward(self, x):
        for weight, bias in self.weights["all"]:
            x = nn.functional.linear(x, weight, bias)
        return x


@pytest.mark.parametrize("limit", ["1M", "1G"])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_plain_list_of_parameters_follows_them(tmp_path, device, limit):
    resident, path = saved(Listed, tmp_path)
    with torch.device(device):
        model = Listed()
    assert torch.equal(ft.stream(model, path, memory_limit=limit)(X), resident(X))


def test_a_plain_tensor_that_would_be_left_without_values_is_refused(tmp_path):
    _, path = saved(layers, tmp_path)
    model = layers()
    for lost in (torch.eye(2, device="meta"), [model[0][0].weight.t()]):
        model[3].table = lost
        with pytest.raises(ValueError, match=r"no checkpoint can fill '3\.table'"):
            ft.stream(model, path, memory_limit="1M")
    model[3].table = table = torch.eye(2)
    assert ft.stream(model, path, memory_limit="1M")[3].table is table


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_hooks_compute_are_not_refused(tmp_path):
    def make():
        hooks = nn.utils.weight_norm, nn.utils.spectral_norm, prune.identity
        return nn.Sequential(*(hook(nn.Linear(256, 256), "weight") for hook in hooks * 3))

    resident, model = twins(make, tmp_path)
    assert torch.equal(model(X), resident(X))


def test_a_checkpoint_of_two_models_or_a_state_dict_is_explained(tmp_path):
    model = layers(1)
    state = model.state_dict()
    torch.save({"model": state, "average": state}, tmp_path / "both.pt")
    with pytest.raises(ValueError, match=r"lacks '0\.0\.weight'.* has 'model\.0\.0\.weight'"):
        ft.stream(model, tmp_path / "both.pt", memory_limit="1M")
    with pytest.raises(TypeError, match="checkpoint must be a path, not OrderedDict"):
        ft.stream(model, state, memory_limit="1M")


def test_the_memory_goes_with_the_model_and_needs_no_collection(tmp_path):
    _, model = twins(layers, tmp_path)
    gc.collect()
    gc.disable()
    try:
        model(X)
        supply = weakref.ref(view_of(model[0][0].weight).storage.backing.supply)
        del model
        assert supply() is None
    finally:
        gc.enable()


def test_a_cast_skips_a_widening_before_it_and_keeps_a_rounding(tmp_path):
    stored = {"half": torch.randn(999).bfloat16(), "full": torch.randn(999)}
    ft.save_file(stored, tmp_path / "model.safetensors")
    lazy = open_checkpoint(tmp_path)
    assert lazy["half"].float().bfloat16().source is lazy["half"].source
    assert torch.equal(read(lazy["half"].float().half()), stored["half"].float().half())
    assert torch.equal(read(lazy["full"].half().float()), stored["full"].half().float())
