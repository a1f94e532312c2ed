"""State that is not plain tensors: it goes to disk, or offload says that it does not."""

import collections
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from adamw_support import assert_equal, copy_params, make_params, params_of, train

from tensorferry.optim import offload
from tensorferry.torch import DiskTensor

# Written by save_state() after train(offload(Averaging(make_params(SHAPES)), ...)), in format 2.
SAVED = Path(__file__).parents[1] / "data" / "optimizer_state_v2.safetensors"
SHAPES = [(5, 3), (4,)]


class Scaled(torch.Tensor):
    def __new__(cls, codes, scale, bits):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scale, bits):
        self.codes, self.scale, self.bits = codes, scale, bits

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.bits

    @staticmethod
    def __tensor_unflatten__(parts, bits, shape, strides):
        return Scaled(parts["codes"], parts["scale"], bits)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Averaging(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for param in params_of(self):
            if not (state := self.state[param]):
                state["votes"] = Scaled(torch.zeros_like(param).char(), torch.tensor(1.0), 3)
                state["recent"] = collections.deque(maxlen=2)
            votes = state["votes"]
            votes.codes += param.grad.sign().char()
            votes.scale /= 2
            state["recent"].append(param.grad.sign())
            param -= votes.codes * votes.scale * votes.bits + sum([*state["recent"]][-2:])


@pytest.mark.parametrize("source", ["file", "stored file", "dict"])
def test_composite_tensors_and_deques_swap_and_resume(source, tmp_path, path):
    theirs, ours = Averaging(make_params(SHAPES)), offload(Averaging(make_params(SHAPES)), tmp_path)
    train(theirs, ours)
    resumed = offload(Averaging(make_params(SHAPES)), tmp_path)
    copy_params(params_of(resumed), params_of(ours))
    ours.save_state(path)
    if source == "dict":
        saved = ours.state_dict()
        assert type(saved["state"][0]["votes"].codes) is torch.Tensor
        resumed.load_state_dict(saved)
    else:
        with pytest.raises(ValueError, match=r"Scaled.*add_safe_globals"):
            resumed.load_state(path)
        with torch.serialization.safe_globals([Scaled]):
            resumed.load_state(path if source == "file" else SAVED)
    for state in [*ours.state.values(), *resumed.state.values()]:
        assert {type(each) for each in (state["votes"].codes, *state["recent"])} == {DiskTensor}
    train(theirs, ours, resumed, seeds=[3, 4])
    assert_equal([params_of(ours), params_of(resumed)], [params_of(theirs)] * 2)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value",
    [torch.ones(3).as_subclass(Marked), np.ones(3), types.SimpleNamespace(basis=[torch.ones(3)])],
    ids=lambda value: type(value).__name__,
)
def test_state_that_cannot_go_to_disk_is_named_and_still_works(value, tmp_path):
    class Keeper(torch.optim.SGD):
        def step(self):
            super().step()
            for param in params_of(self):
                self.state[param]["kept"] = value

    words = rf"leaves Keeper's state 'kept' \({type(value).__name__}\) in memory"
    plain, inner = (Keeper(make_params(SHAPES), momentum=0.9) for _ in range(2))
    with pytest.warns(RuntimeWarning, match=words):
        train(plain, ours := offload(inner, tmp_path))
    assert_equal(params_of(ours), params_of(plain))
    assert all(state["kept"] is value for state in ours.state.values())
    with pytest.warns(RuntimeWarning, match=words):
        offload(plain, tmp_path)


def test_what_stays_in_memory_is_warned_of(tmp_path):
    inner = torch.optim.SGD(params := make_params(SHAPES), momentum=0.9)
    inner.table, inner.history = torch.ones(256), [torch.ones(1 << 19)]
    params[0].grad = torch.ones(SHAPES[0]).to_sparse()
    with pytest.warns(RuntimeWarning) as caught:
        offload(inner, tmp_path).step()
    assert {str(each.message) for each in caught} == {
        "offload() leaves SGD's sparse state 'momentum_buffer' in memory",
        "offload() leaves SGD's attribute 'history' in memory",
    }
