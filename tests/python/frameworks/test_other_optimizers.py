"""offload() around torchao's and pytorch_optimizer's optimizers, and OmegaConf's options."""

import pytest
import torch
from adamw_support import LEAST_MEMORY, assert_equal, copy_params, make_params, params_of, train
from support import require

import tensorferry.torch as ft
from tensorferry.optim import AdamW, offload

others = require("pytorch_optimizer")
omegaconf = require("omegaconf")
torchao = require("torchao.optim")

SHAPES = [(64, 64), (64, 64), (17,)]


def assert_on_disk(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    values = [each for value in values for each in (value if type(value) is list else [value])]
    tensors = [getattr(each, "codes", each) for each in values if torch.is_tensor(each)]
    assert {type(each) for each in tensors if each.dim()} == {ft.DiskTensor}


def check_resumes(kind, folder):
    """From a state file, from torch's checkpoint of the plain one, and the other way round."""
    plain, ours = (
        kind(make_params(SHAPES)),
        offload(kind(make_params(SHAPES)), folder, LEAST_MEMORY),
    )
    train(plain, ours)
    ours.save_state(folder / "state")
    torch.save(plain.state_dict(), folder / "plain.pt")
    ft.save(ours.state_dict(), folder / "ours.pt")

    swapped = [offload(kind(make_params(SHAPES)), folder, LEAST_MEMORY) for _ in range(2)]
    back = kind(make_params(SHAPES))
    swapped[0].load_state(folder / "state")
    swapped[1].load_state_dict(torch.load(folder / "plain.pt"))
    back.load_state_dict(torch.load(folder / "ours.pt"))
    for optimizer in ours, *swapped:
        assert_on_disk(optimizer)
    for optimizer in back, *swapped:
        copy_params(params_of(optimizer), params_of(plain))
    train(plain, ours, back, *swapped, seeds=[3, 4])
    for optimizer in ours, back, *swapped:
        assert_equal(params_of(optimizer), params_of(plain))


# AdaFactor's loading code puts the tensors that it was given in its state.
@pytest.mark.parametrize("name", ["Lion", "SOAP", "CAME", "AdaFactor"])
def test_pytorch_optimizer(name, tmp_path):
    check_resumes(getattr(others, name), tmp_path)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchao(name, tmp_path):
    with torch.compiler.set_stance("force_eager"):  # Compiling its step takes half a minute.
        check_resumes(getattr(torchao, name), tmp_path)


def test_refusals(tmp_path):
    with pytest.raises(TypeError, match=r"Lookahead can't be offloaded.*another optimizer"):
        offload(others.Lookahead(torch.optim.AdamW(make_params(SHAPES))), tmp_path)
    with pytest.raises(TypeError, match=r"Adai can't be offloaded.*all the others"):
        offload(others.Adai(make_params(SHAPES)), tmp_path)


def test_state_that_stays_in_memory_is_named(tmp_path):
    plain, inner = (others.ScalableShampoo(make_params(SHAPES)) for _ in range(2))
    with pytest.warns(RuntimeWarning, match=r"ScalableShampoo's state .* in memory"):
        train(plain, ours := offload(inner, tmp_path, LEAST_MEMORY))
    assert_equal(params_of(ours), params_of(plain))


@pytest.mark.parametrize("name", ["AdamW", "offload"])
def test_options_from_omegaconf(name, tmp_path, path):
    def make(**options):
        groups = [{"params": make_params(SHAPES), **options}]
        if name == "AdamW":
            return AdamW(groups, swap_dir=tmp_path)
        return offload(torch.optim.AdamW(groups), tmp_path)

    options = {"betas": [0.5, 0.75], "schedule": {"drops": [1, 2]}}
    first, resumed = make(**omegaconf.OmegaConf.create(options)), make()
    assert type(first.param_groups[0]["betas"]) is omegaconf.ListConfig
    train(first)
    first.save_state(path)
    resumed.load_state(path)
    assert {key: resumed.param_groups[0][key] for key in options} == options
    copy_params(params_of(resumed), params_of(first))
    train(first, resumed)
    assert_equal(params_of(resumed), params_of(first))
