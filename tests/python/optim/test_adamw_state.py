"""AdamW's state, exchanged with torch's and saved in files."""

import copy
import os

import pytest
import safetensors.torch
import torch
from adamw_support import (
    LEAST_MEMORY,
    SHAPES,
    assert_close,
    assert_equal,
    copy_params,
    make_params,
    params_of,
    train,
)

import tensorferry as ferry
from tensorferry.optim import AdamW, offload


@pytest.fixture
def on_disk(tmp_path):
    return lambda params, **options: AdamW(
        params, swap_dir=tmp_path, memory_limit=LEAST_MEMORY, **options
    )


def twin_params(optimizer):
    return [param.detach().clone().requires_grad_() for param in params_of(optimizer)]


@pytest.mark.parametrize("amsgrad", [False, True])
def test_state_dict_goes_to_torch(on_disk, amsgrad):
    ours = on_disk(make_params(), lr=0.02, amsgrad=amsgrad)
    reference = torch.optim.AdamW(make_params(), lr=0.02, amsgrad=amsgrad)
    train(ours, reference)
    assert ours.state_dict()["param_groups"] == reference.state_dict()["param_groups"]
    assert_close(ours.state_dict()["state"], reference.state_dict()["state"])

    theirs = torch.optim.AdamW(twin_params(ours))
    theirs.load_state_dict(ours.state_dict())
    train(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "fused": True}], ids=str)
def test_state_dict_comes_from_torch(on_disk, options):
    params = make_params()
    if not options:
        params[0] = params[0].detach().t().contiguous().t().requires_grad_()  # and so its state
    theirs = torch.optim.AdamW(params, lr=0.02, **options)
    ours = on_disk(make_params())
    train(theirs)
    train(ours, seeds=[9])
    del theirs.state[params[4]]  # what ours had for it must go too
    copy_params(params_of(ours), params)
    ours.load_state_dict(theirs.state_dict())
    train(ours, theirs)
    assert_close(params_of(ours), params)


def test_hooks_see_whole_state_dicts(on_disk):
    optimizer, seen = on_disk(make_params([(3,)])), []
    train(optimizer)
    optimizer.register_state_dict_post_hook(lambda _, d: seen.append(set(d["state"][0])))
    optimizer.register_load_state_dict_pre_hook(lambda _, d: seen.append(set(d["state"][0])))
    optimizer.register_load_state_dict_post_hook(lambda it: it.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [{"step", "exp_avg", "exp_avg_sq"}] * 3


@pytest.mark.parametrize("when", ["state_dict_post", "load_state_dict_pre"])
def test_a_hook_can_move_states_between_parameters(on_disk, path, when):
    optimizer = on_disk(make_params([(3,), (3,)]))
    train(optimizer)
    before = optimizer.state_dict()["state"]
    with getattr(optimizer, f"register_{when}_hook")(
        lambda _, packed: packed | {"state": {0: packed["state"][1]}}
    ):
        optimizer.save_state(path)
        optimizer.load_state(path)
    assert_equal(optimizer.state_dict()["state"], {0: before[1]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("through", ["file", "dict"])
def test_a_resumed_run_has_the_same_bits(on_disk, path, dtype, through):
    first = on_disk(make_params(dtype=dtype), lr=1e-4, betas=(0.8, 0.9), amsgrad=True)
    train(first)
    second = on_disk(make_params(dtype=dtype, seed=1))
    if through == "file":
        first.save_state(path)
        second.load_state(path)
    else:
        torch.save(first.state_dict(), path)
        second.load_state_dict(torch.load(path))
    copy_params(params_of(second), params_of(first))
    train(first, second)
    assert_equal(params_of(second), params_of(first))
    assert_equal(second.state_dict()["state"], first.state_dict()["state"])
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]


def test_the_state_before_any_step_can_be_saved(on_disk, path):
    fresh, used = on_disk(make_params()), on_disk(make_params())
    fresh.save_state(path)
    train(used)
    used.load_state(path)
    assert used.state_dict()["state"] == {}


def test_stock_safetensors_reads_the_file(on_disk, path):
    optimizer = on_disk(make_params())
    train(optimizer)
    optimizer.save_state(path)
    tensors = safetensors.torch.load_file(path)
    for position, state in optimizer.state_dict()["state"].items():
        for key, value in state.items():
            assert_equal(tensors[f"state.{position}.{key}"], value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_file_of_an_offloaded_torch_adamw_loads(on_disk, tmp_path, path, dtype):
    theirs = offload(torch.optim.AdamW(make_params(dtype=dtype)), swap_dir=tmp_path)
    train(theirs)
    theirs.save_state(path)
    ours = on_disk(twin_params(theirs))
    ours.load_state(path)
    torch.testing.assert_close(
        ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0, check_dtype=False
    )


def test_a_state_that_does_not_fit_changes_nothing(on_disk, path):
    optimizer = on_disk(make_params())
    train(optimizer)
    before = copy.deepcopy(optimizer.state_dict())

    for other, words in [
        (torch.optim.AdamW(make_params(SHAPES[1:])), r"groups of \[6\]"),
        (torch.optim.AdamW(make_params([*SHAPES[:-1], (256, 256)])), r"6 has shape \(256, 256\)"),
        (torch.optim.SGD(make_params(), momentum=0.9), "not AdamW's state"),
        (torch.optim.Adamax(make_params()), "lacks .'exp_avg_sq'"),
    ]:
        train(other, seeds=[7])
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(other.state_dict())

    with pytest.raises(FileNotFoundError):
        optimizer.load_state(path)
    optimizer.save_state(path)
    with path.open("r+b") as file:
        file.seek(-100_000, os.SEEK_END)
        file.write(b"damage")
    with pytest.raises(ferry.ChecksumError):
        optimizer.load_state(path)
    safetensors.torch.save_file({"weight": torch.ones(3)}, path)
    with pytest.raises(ferry.FormatError):
        optimizer.load_state(path)

    assert_equal(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("used", [False, True])
def test_assigned_state_is_adopted(on_disk, dtype, used):
    first = on_disk(make_params(dtype=dtype), amsgrad=True)
    train(first)
    saved = first.state_dict()
    del saved["state"][0]["max_exp_avg_sq"]  # what `second` has for it must go too
    first.load_state_dict(saved)
    second = on_disk(make_params(dtype=dtype), amsgrad=True)
    if used:
        train(second, seeds=[9])
    copy_params(params_of(second), params_of(first))
    for position, param in enumerate(params_of(second)):
        second.state[param] = dict(saved["state"][position])
    if used:
        assert_equal(second.state_dict()["state"], saved["state"])
    train(first, second, seeds=[4])
    assert_equal(params_of(second), params_of(first))
    assert_equal(second.state_dict()["state"], first.state_dict()["state"])
    in_memory = {k for s in second.state.values() for k, v in s.items() if type(v) is torch.Tensor}
    assert in_memory == {"step"}


def test_state_can_be_moved_exchanged_and_partly_replaced(on_disk):
    optimizers = on_disk(make_params([(5,)] * 4)), torch.optim.AdamW(make_params([(5,)] * 4))
    train(*optimizers)
    for optimizer in optimizers:
        state, params = optimizer.state, optimizer.param_groups[0]["params"]
        old, b, c, d = params
        params[0] = old.detach().clone().requires_grad_()
        state[params[0]] = state.pop(old)
        state[b], state[c] = state[c], state[b]
        state[d]["exp_avg"] = torch.ones(5)
    train(*optimizers)
    assert_close(*map(params_of, optimizers))
    assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_assigned_state_that_cannot_be_used_is_refused(on_disk):
    optimizer = on_disk(make_params([(5,), (5,)]))
    a, b = params_of(optimizer)
    train(optimizer)
    own, before = optimizer.state[a], optimizer.state_dict()["state"]
    for state, words in [
        (own | {"exp_avg": own["exp_avg_sq"]}, "has it twice"),
        (dict(optimizer.state[b]), "another parameter has it too"),
        (own | {"exp_avg": torch.ones(6)}, r"shape \(6,\)"),
        ({"step": own["step"]}, "lacks"),
    ]:
        optimizer.state[a] = state
        for use in (optimizer.step, optimizer.state_dict):
            with pytest.raises(ValueError, match=words):
                use()
    optimizer.state[a] = own
    assert_equal(optimizer.state_dict()["state"], before)


def test_a_load_reserves_room_once_for_each_parameter(on_disk):
    first = on_disk(make_params([(5,)]), amsgrad=True)
    train(first)
    frozen = on_disk([torch.zeros(5)])
    frozen.load_state_dict(first.state_dict())
    assert [slot.number for slot in frozen._pipeline.slots.values()] == [0]


def test_offload_leaves_out_the_master_weights(on_disk, tmp_path, path):
    ours = on_disk(make_params([(5,), ()], torch.bfloat16))
    train(ours)
    ours.save_state(path)
    theirs = offload(torch.optim.AdamW(twin_params(ours)), tmp_path)
    theirs.load_state(path)
    train(theirs)
    for state in theirs.state.values():
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
        assert state["exp_avg"].dtype is torch.bfloat16
