"""Both optimizers where torch's go: lazy modules, copies, compiled steps, others' checkpoints."""

import copy
import enum
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from adamw_support import assert_close, assert_equal, make_params, params_of, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorferry.torch as ft
from tensorferry.dcp import Reader
from tensorferry.optim import AdamW, offload

SHAPES = [(70, 50), (17,), ()]
MAKERS = {
    "AdamW": lambda params, folder: AdamW(params, eps=1e-3, swap_dir=folder),
    "offload": lambda params, folder: offload(in_memory(params), folder),
}


def in_memory(params):
    return torch.optim.AdamW(params, eps=1e-3)


@pytest.fixture(params=MAKERS)
def make(request, tmp_path):
    return lambda params, folder=tmp_path: MAKERS[request.param](params, folder)


def is_on_disk(optimizer):
    moments = [optimizer.state[param]["exp_avg"] for param in params_of(optimizer) if param.dim()]
    return {type(each) for each in moments} == {ft.DiskTensor}


def fit(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.ones(2, 5, dtype=next(model.parameters()).dtype)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_lazy_modules(make, path):
    def run(make):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Linear(4, 2))
        optimizer = make(model.parameters())
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        fit(model, optimizer)
        return optimizer

    ours = run(make)
    assert is_on_disk(ours)
    assert_close(params_of(ours), params_of(run(in_memory)))


def saved_and_loaded(module):
    def duplicate(value):
        module.save(value, file := io.BytesIO())
        return module.load(io.BytesIO(file.getvalue()), weights_only=False)

    return duplicate


@pytest.mark.filterwarnings("ignore:Seems like")  # As with a copy of torch's.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), *map(saved_and_loaded, [torch, ft])],
    ids=["deepcopy", "pickle", "torch.save", "ft.save"],
)
def test_a_copy_goes_on_by_itself(make, duplicate, dtype, tmp_path, monkeypatch):
    (tmp_path / "swap").mkdir()
    monkeypatch.chdir(tmp_path)
    first = make(make_params(SHAPES, dtype), "swap")
    monkeypatch.chdir("swap")
    scheduler = torch.optim.lr_scheduler.StepLR(first, 1, 0.5)
    train(first)
    params, second, its_scheduler = duplicate((params_of(first), first, scheduler))
    assert type(second) is type(first) and is_on_disk(second)
    assert [*map(id, params)] == [*map(id, params_of(second))]
    assert its_scheduler.optimizer is second
    for optimizer, each in (first, scheduler), (second, its_scheduler):
        train(optimizer, seeds=[3])
        each.step()
        train(optimizer, seeds=[4])
    assert_equal(params, params_of(first))
    assert_equal(second.state_dict()["state"], first.state_dict()["state"])


def test_a_shallow_copy_shares_the_state(make):
    ours, theirs = make(make_params(SHAPES)), in_memory(make_params(SHAPES))
    train(ours, theirs)
    for optimizer in copy.copy(ours), ours:
        train(optimizer, theirs)
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.slow
def test_a_compiled_training_step(make):
    def run(make, compile):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3)
        optimizer = make(model.parameters())
        step = compile(lambda: fit(model, optimizer, steps=1))
        for _ in range(3):
            step()
        return params_of(optimizer)

    compiled = run(make, lambda step: torch.compile(step, backend="aot_eager"))
    assert_close(compiled, run(in_memory, lambda step: step))


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


def test_group_options_that_are_not_plain_data(make, path):
    options = {"phase": Phase.LATE, "rule": torch.sign, "tags": {"a"}, "log": Path("a/b")}
    options["device"] = torch.device("cpu")
    make([{"params": make_params(SHAPES), **options}]).save_state(path)

    resumed = make([{"params": make_params(SHAPES), "phase": Phase.EARLY, "rule": torch.abs}])
    with pytest.raises(ValueError, match=r"'rule' of group 0 was torch.*sign"):
        resumed.load_state(path)
    assert resumed.param_groups[0]["phase"] is Phase.EARLY
    resumed.param_groups[0]["rule"] = torch.sign
    resumed.load_state(path)
    assert {key: resumed.param_groups[0][key] for key in options} == options


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reading", ["ours", "stock", "switch"])
@pytest.mark.parametrize("saver", ["torch", "ours"])
def test_a_bfloat16_dcp_checkpoint_resumes(make, saver, reading, path, request):
    def job(make, seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(5, 3).bfloat16()
        return model, make(model.parameters())

    def state_of(job):
        return dict(zip(["model", "optim"], get_state_dict(*job), strict=True))

    first = job(in_memory if saver == "torch" else make, 0)
    fit(*first)
    dcp.save(state_of(first), checkpoint_id=path)

    expected, resumed = job(make, 1), job(make, 2)
    expected[0].load_state_dict(first[0].state_dict())
    expected[1].load_state_dict(first[1].state_dict())
    state = state_of(resumed)
    if reading == "ours":
        dcp.load(state, storage_reader=Reader(path))
    elif reading == "switch":
        request.getfixturevalue("switch")
        dcp.load(state, storage_reader=dcp.FileSystemReader(path))
    else:
        dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optim"])
    fit(*expected), fit(*resumed)
    assert_equal(resumed[0].state_dict(), expected[0].state_dict())
    assert_equal(resumed[1].state_dict()["state"], expected[1].state_dict()["state"])

    state["optim"]["state"]["bias"]["other"] = torch.zeros(3)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*bias\.other"):
        dcp.load(state, storage_reader=Reader(path))
