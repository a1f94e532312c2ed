"""Code that walks, moves, reads or edits optimizer.state, on both optimizers and on torch's."""

import collections
import copy
import errno
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from adamw_support import assert_close, make_params, params_of, set_gradients, train
from support import MIB, count_descriptors, fork, in_new_process, memory_status

import tensorferry.torch as ft
from tensorferry.optim import AdamW, offload

SHAPES = [(700, 500), (700, 500), (17,), (0, 3)]
MAKERS = {
    "AdamW": lambda params, folder, **more: AdamW(params, swap_dir=folder, **more),
    "offload": lambda params, folder, **more: offload(torch.optim.AdamW(params, **more), folder),
}


@pytest.fixture(params=MAKERS)
def name(request):
    return request.param


@pytest.fixture
def make(name, tmp_path):
    return lambda params, **more: MAKERS[name](params, tmp_path, **more)


def arrays_of(optimizer):
    for state in optimizer.state.values():
        yield from ((state, key) for key in list(state) if key != "step")


def each_array(edit):
    return lambda optimizer, a, b: [edit(*each) for each in arrays_of(optimizer)] and None


def assigning(change):
    return each_array(lambda state, key: state.update({key: change(state[key])}))


def exchange(optimizer, a, b):
    a["exp_avg"], b["exp_avg"] = b["exp_avg"], a["exp_avg"]
    return a["exp_avg"], b["exp_avg"]


def set_aside_and_restore(optimizer, a, b):
    param = params_of(optimizer)[0]
    old = optimizer.state.pop(param)
    train(optimizer, seeds=[7])
    fresh, optimizer.state[param] = optimizer.state[param], old
    return fresh, old


def replace_and_keep_the_old(optimizer, a, b):
    old, a["exp_avg"] = a["exp_avg"], torch.ones(SHAPES[0])
    return old


def keep_across_a_load(optimizer, a, b):
    saved = copy.deepcopy(optimizer.state_dict())
    train(optimizer, seeds=[7])
    optimizer.load_state_dict(saved)
    return a["exp_avg"][5:], b


def load_its_own_tensors(optimizer, a, b):
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: b, 1: a}})


def roll_back(optimizer, a, b):
    before = [copy.deepcopy(each) for each in (a, b)]
    train(optimizer, seeds=[7])
    optimizer.state.update(zip(params_of(optimizer), before, strict=False))


def assign_and_keep(optimizer, a, b):
    a["exp_avg"] = a["exp_avg"] * 0.5
    b["exp_avg"].data = b["exp_avg"].data * 2
    return a["exp_avg"], a["exp_avg"][3], b["exp_avg"]


# What one returns is compared after further steps.
EDITS = {
    "zero_": each_array(lambda state, key: state[key].zero_()),
    "behind is_tensor": each_array(lambda s, key: torch.is_tensor(s[key]) and s[key].mul_(0.5)[:0]),
    "rows": lambda _, a, b: (a["exp_avg"][3::7].zero_(), b["exp_avg_sq"].t()[2].add_(1)),
    "mask": lambda _, a, b: a["exp_avg"].__setitem__(b["exp_avg"] > 0, 0),
    "copy_": lambda _, a, b: a["exp_avg"].copy_(b["exp_avg"]),
    "a held tensor follows the steps": lambda _, a, b: (a, a["exp_avg"].view(-1)[5:]),
    "norms": lambda optimizer, a, b: [s[k].norm() / 1000 for s, k in arrays_of(optimizer)],
    "to": assigning(lambda tensor: tensor.to("cpu", copy=True)),
    "scaled": assigning(lambda tensor: tensor * 0.25),
    "through float64": assigning(lambda tensor: tensor.double().float()),
    "zeros_like": assigning(torch.zeros_like),
    "pickled": assigning(lambda tensor: pickle.loads(pickle.dumps(tensor))),
    "data": each_array(lambda s, key: setattr(s[key], "data", s[key].data.abs() * 2)),
    "a view of itself": lambda _, a, b: a.update(exp_avg=a["exp_avg"].view(500, 700).t()),
    "exchange": exchange,
    "set aside": set_aside_and_restore,
    "replace": replace_and_keep_the_old,
    "keep across a load": keep_across_a_load,
    "load its own": load_its_own_tensors,
    "roll back": roll_back,
    "an assigned tensor follows the steps": assign_and_keep,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_the_effect_that_it_has_in_torch(make, edit):
    def run(optimizer):
        train(optimizer, seeds=[0, 1])
        kept = EDITS[edit](optimizer, *list(optimizer.state.values())[:2])
        train(optimizer, seeds=[2, 3])
        return params_of(optimizer), optimizer.state_dict()["state"], kept

    # The large eps keeps rounding from growing.
    ours = make(make_params(SHAPES), eps=0.1)
    found, expected = run(ours), run(torch.optim.AdamW(make_params(SHAPES), eps=0.1))
    if edit == "exchange":  # AdamW moves the bytes, so the two that were held no longer follow.
        found, expected = found[:2], expected[:2]
    assert_close(found, expected)
    assert all(type(state[key]) is ft.DiskTensor for state, key in arrays_of(ours))


def test_state_passes_to_another_optimizer(make, tmp_path):
    def run(first, second):
        train(first)
        second.state.update(zip(params_of(second), first.state.values(), strict=True))
        train(second)
        return params_of(second)

    expected = run(*(torch.optim.AdamW(make_params(SHAPES)) for _ in range(2)))
    for other in MAKERS.values():
        assert_close(run(make(make_params(SHAPES)), other(make_params(SHAPES), tmp_path)), expected)
    assert_close(run(make(make_params(SHAPES)), torch.optim.AdamW(make_params(SHAPES))), expected)


@pytest.mark.parametrize("in_place", [False, True], ids=["new parameter", "new data"])
def test_parameters_that_grow_and_shrink_leave_nothing_behind(make, in_place):
    def resize(optimizer, rows):
        members = optimizer.param_groups[0]["params"]
        old, state = members[0], optimizer.state.pop(members[0])
        if in_place:
            old.data, old.grad = old.data[rows], None
        else:
            members[0] = old.detach()[rows].requires_grad_()
        optimizer.state[members[0]] = {k: v[rows] if v.dim() else v for k, v in state.items()}
        return weakref.ref(old)

    shapes = [(700, 500), (17,), (5, 5)]
    ours, theirs = (
        make(make_params(shapes), eps=0.1),
        torch.optim.AdamW(make_params(shapes), eps=0.1),
    )
    train(ours, theirs)
    held = [each.state[params_of(each)[1]]["exp_avg"][2:] for each in (ours, theirs)]
    # One leaves its group for a while, and keeps its state.
    resting = [each.param_groups[0]["params"].pop() for each in (ours, theirs)]
    for turn in range(8):
        rows = torch.arange(690 + turn * (-1) ** turn) % 680
        old, _ = resize(ours, rows), resize(theirs, rows)
        train(ours, theirs, seeds=[turn])
        assert in_place or old() is None
        assert ours._scratch.store.stats()["live_bytes"] <= 3.5 * 8 * 700 * 500
    for optimizer, param in zip((ours, theirs), resting, strict=True):
        optimizer.param_groups[0]["params"].append(param)
    train(ours, theirs)
    assert_close(*([params_of(each), each.state_dict()["state"]] for each in (ours, theirs)))
    assert_close(*held)


def test_a_part_that_was_dropped_comes_back_as_zeros(tmp_path):
    ours, theirs = (AdamW(make_params([(9,)]), swap_dir=tmp_path, amsgrad=True) for _ in range(2))
    train(ours, theirs)
    for optimizer in (ours, theirs):
        next(iter(optimizer.state.values()))["exp_avg_sq"].zero_()
    del next(iter(ours.state.values()))["max_exp_avg_sq"]
    next(iter(theirs.state.values()))["max_exp_avg_sq"].zero_()
    train(ours, theirs, seeds=[5])
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_a_tensor_for_two_parameters_is_refused(make):
    optimizer = make(make_params(SHAPES))
    train(optimizer)
    a, b, *_ = optimizer.state.values()
    a["exp_avg"] = b["exp_avg"]
    with pytest.raises(ValueError, match=r"another parameter has it too; assign a clone\(\)"):
        optimizer.step()
    a["exp_avg"] = b["exp_avg"].clone()
    optimizer.step()


def test_a_group_option_that_is_a_container_of_another_kind_is_saved(make, path):
    optimizer = make(make_params([(3,)]))
    optimizer.param_groups[0]["notes"] = collections.UserDict(sizes=collections.UserList([1, 2]))
    optimizer.save_state(path)
    optimizer.load_state(path)
    assert optimizer.param_groups[0]["notes"] == {"sizes": [1, 2]}


def test_a_missing_directory_is_not_made(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"make the directory.*absent"):
        MAKERS[name](make_params([(3,)]), tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.slow
def test_a_compiled_function_may_step(make):
    ours, theirs = make(make_params(SHAPES[2:])), torch.optim.AdamW(make_params(SHAPES[2:]))
    train(ours, theirs, seeds=[0])
    step = torch.compile(lambda: ours.step(), backend="eager")
    for _ in range(2):
        step(), theirs.step()
    assert_close(params_of(ours), params_of(theirs))


@in_new_process
def test_failures_spoil_only_their_own_optimizer(tmp_path, device):
    for name, make in MAKERS.items():
        (folder := tmp_path / name).mkdir()
        first, second = (make(make_params([(9,)]), folder) for _ in range(2))
        train(first, second)
        saved, held = first.state_dict(), next(iter(first.state.values()))["exp_avg"]

        def child(held=held):
            with pytest.raises(RuntimeError, match="process that made it"):
                held.sum()

        fork(child)()
        device.errno = errno.EIO
        with pytest.raises(OSError, match="Input/output error"):
            first.step()
        device.errno = 0
        train(second)
        for use in (first.step, held.sum, lambda held=held, at=folder: ft.save(held, at / "saved")):
            with pytest.raises(RuntimeError, match="half updated"):
                use()
        first.load_state_dict(saved)
        train(first)
        assert_close(first.state_dict()["state"], second.state_dict()["state"])


@in_new_process
def test_an_optimizer_for_each_of_291_parameters(tmp_path):
    shapes = [(64, 1 + at % 50) for at in range(291)]
    reference = torch.optim.AdamW(make_params(shapes))
    train(reference)
    for make in MAKERS.values():
        train(make(make_params(shapes[:1]), tmp_path))
        params = make_params(shapes)
        Path("/proc/self/clear_refs").write_text("5")
        memory, descriptors = memory_status("VmRSS"), count_descriptors()
        optimizers = [make([param], tmp_path) for param in params]
        for seed in range(3):
            set_gradients(seed, params)
            for optimizer in optimizers:
                optimizer.step()
        assert count_descriptors() - descriptors <= 2
        assert memory_status("VmHWM") - memory <= 48 * MIB
        assert_close(params, params_of(reference))
        del optimizers, optimizer
        assert count_descriptors() <= descriptors
