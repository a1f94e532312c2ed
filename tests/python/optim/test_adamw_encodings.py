"""AdamW with its state in bfloat16 or in 8 bits."""

import copy
import math
import pickle

import pytest
import torch
from adamw_support import LEAST_MEMORY, assert_equal, copy_params, make_params, train

from tensorferry.optim import AdamW

SMALL = ["bfloat16", "int8"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The distance between neighbouring moments, at most, as a share of their size.
UNIT = {"float32": 0, "bfloat16": 2**-7, "int8": 2**-3}
MOMENTS = ("exp_avg", "exp_avg_sq")


def one_parameter(folder, state_dtype, values, **options):
    param = values.clone().requires_grad_()
    return param, AdamW([param], swap_dir=folder, state_dtype=state_dtype, **options)


def step_on(param, optimizer, gradient, times=1):
    param.grad = gradient.to(param.dtype)
    for _ in range(times):
        optimizer.step()
    return optimizer.state_dict()["state"][0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", SMALL)
def test_steps_stay_near_those_with_float32_state(tmp_path, state_dtype, dtype):
    start, exact, small = (make_params(dtype=dtype) for _ in range(3))
    optimizers = [
        AdamW(params, lr=0.01, amsgrad=True, swap_dir=tmp_path, state_dtype=name)
        for params, name in [(exact, "float32"), (small, state_dtype)]
    ]
    train(*optimizers, seeds=range(5))
    start, exact, small = (
        torch.cat([each.state.get(p, {}).get("master_weight", p).float().flatten() for p in params])
        for each, params in zip([optimizers[0], *optimizers], [start, exact, small], strict=True)
    )
    assert 0 < (small - exact).norm() < UNIT[state_dtype] / 2 * (exact - start).norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", SMALL)
def test_every_way_to_resume_gives_the_same_bits(tmp_path, state_dtype, dtype):
    def make(params, **options):
        return AdamW(params, amsgrad=True, swap_dir=tmp_path, state_dtype=state_dtype, **options)

    params, path = make_params(dtype=dtype), tmp_path / "state.safetensors"
    optimizer = make(params)
    train(optimizer)
    optimizer.save_state(path)
    # With other chunks, and with the weights loaded after the state or before it.
    late, early = make_params(dtype=dtype, seed=1), copy.deepcopy(params)
    from_file, from_dict = make(late, memory_limit=LEAST_MEMORY), make(early)
    from_file.load_state(path)
    copy_params(late, params)
    from_dict.load_state_dict(optimizer.state_dict())
    others = [from_file, from_dict, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]

    train(optimizer, *others, seeds=[3, 4])
    for other in others:
        assert_equal(other.param_groups[0]["params"], params)
        assert_equal(other.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("state_dtype", SMALL)
def test_strides_and_neighbours_change_no_bit(tmp_path, state_dtype):
    (alone,) = make_params([(1500, 1501)], torch.bfloat16)
    strided = alone.detach().t().contiguous().t().requires_grad_()
    neighbour = torch.ones(77, dtype=torch.bfloat16, requires_grad=True)
    for params in [alone], [neighbour, strided]:
        optimizer = AdamW(params, swap_dir=tmp_path, state_dtype=state_dtype)
        params[-1].grad = make_params([alone.shape], torch.bfloat16, seed=1)[0].detach()
        for _ in range(3):
            optimizer.step()
    assert_equal(strided, alone)


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "int8"), ("float32", "bfloat16"), ("int8", "float32")]
)
def test_a_state_file_converts(tmp_path, source, target):
    params, path = make_params(dtype=torch.bfloat16), tmp_path / "state.safetensors"
    saver, loader = (
        AdamW(params, swap_dir=tmp_path, state_dtype=each) for each in (source, target)
    )
    train(saver)
    saver.save_state(path)
    loader.load_state(path)
    saved, loaded = (each.state_dict()["state"] for each in (saver, loader))
    for index, param in enumerate(params):
        for key in MOMENTS:
            floor = 1e-4 if (target, key) == ("int8", "exp_avg") else 1e-9
            torch.testing.assert_close(
                loaded[index][key], saved[index][key], rtol=UNIT[target] / 2, atol=floor
            )
        master = loaded[index]["master_weight"]
        torch.testing.assert_close(master, saved[index]["master_weight"], rtol=2**-15, atol=0)
        assert_equal(master.bfloat16(), param.detach())


@pytest.mark.parametrize("state_dtype", SMALL)
def test_slow_averages_rise_and_decay(tmp_path, state_dtype):
    """Each step changes them by far less than half a unit."""
    ones = torch.ones(4096)
    param, optimizer = one_parameter(tmp_path, state_dtype, ones, betas=(0.999, 0.999))
    step_on(param, optimizer, ones)
    for gradient in 0, 2:
        for key in MOMENTS:
            optimizer.state[param][key].fill_(1)
        state = step_on(param, optimizer, gradient * ones, times=100)
        for key, goal in zip(MOMENTS, (gradient, gradient**2), strict=True):
            expected = goal + (1 - goal) * 0.999**100
            assert state[key].mean().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("state_dtype", SMALL)
def test_each_place_in_a_block_rounds_fairly_and_afresh(tmp_path, state_dtype):
    """The mean lands a quarter of a unit above 1."""
    ones = torch.ones(4096, 128)
    param, optimizer = one_parameter(tmp_path, state_dtype, ones, betas=(0.0, 0.999))
    first, second = (
        (step_on(param, optimizer, ones + UNIT[state_dtype] / 4)["exp_avg"] > 1).float()
        for _ in range(2)
    )
    assert (first.mean(0) - 1 / 4).abs().max() < 0.03
    assert (first.mean(1) - 1 / 4).abs().max() < 0.2
    assert (first * second).mean().item() == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("state_dtype", SMALL)
def test_updates_below_the_masters_last_bit_add_up(tmp_path, state_dtype):
    ones = torch.ones(4096, dtype=torch.bfloat16)
    param, optimizer = one_parameter(tmp_path, state_dtype, ones, lr=0, weight_decay=0)
    step_on(param, optimizer, -ones)
    # Just short of the tie between two weights, which they have to cross. A unit is 3e-5.
    start = 1 + 2**-8 - 2**-14
    optimizer.state[param]["master_weight"].fill_(start)
    optimizer.param_groups[0]["lr"] = 2**-18
    master = step_on(param, optimizer, -ones, times=64)["master_weight"]
    assert (master - start).mean().item() == pytest.approx(64 * 2**-18, rel=0.05)
    assert_equal(master.bfloat16(), param.detach())


@pytest.mark.parametrize("state_dtype", SMALL)
def test_no_step_is_large_beside_a_huge_gradient(tmp_path, state_dtype):
    gradient = torch.logspace(-15, 15, 128)
    param, optimizer = one_parameter(tmp_path, state_dtype, torch.zeros(128), lr=1, eps=1e-30)
    state = step_on(param, optimizer, gradient)
    assert (state["exp_avg_sq"] >= 0.001 * gradient**2 * (1 - UNIT[state_dtype])).all()
    before = param.detach().clone()
    step_on(param, optimizer, 0 * gradient)
    assert (param - before).abs().max() < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", SMALL)
def test_zeros_infinities_and_nans_stay_in_their_places(tmp_path, state_dtype, dtype):
    gradient, ones = torch.ones(200), torch.ones(200, dtype=dtype)
    clean = step_on(*one_parameter(tmp_path, state_dtype, ones), gradient, times=2)
    gradient[:5] = torch.tensor([0, math.inf, -math.inf, math.nan, 0])
    param, optimizer = one_parameter(tmp_path, state_dtype, ones, weight_decay=0.01)
    state = step_on(param, optimizer, gradient, times=2)
    for key, expected in zip(MOMENTS, (gradient[:5], gradient[:5] ** 2), strict=True):
        torch.testing.assert_close(state[key][:5], expected, equal_nan=True)
        assert_equal(state[key][5:], clean[key][5:])
    assert param.isnan().nonzero().flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_changes_no_bit_of_its_blocks_other_elements(tmp_path, dtype):
    """Blocks that have none are coded by shorter loops."""
    values, gradient = (each.detach() for each in make_params([(512, 128)] * 2, dtype))
    gradient *= torch.logspace(-6, 2, 128)
    states = []
    for first in 0, math.nan:
        values[:, 0] = gradient[:, 0] = first
        param, optimizer = one_parameter(tmp_path, "int8", values, amsgrad=True)
        state = step_on(param, optimizer, gradient, times=3) | {"weight": param.detach()}
        states.append({key: each[:, 1:] for key, each in state.items() if key != "step"})
    assert_equal(*states)


@pytest.mark.parametrize("state_dtype", SMALL)
def test_a_changed_weight_wins_over_its_master(tmp_path, state_dtype):
    (values,) = make_params([(1000,)], torch.bfloat16)
    param, optimizer = one_parameter(tmp_path, state_dtype, values.detach())
    step_on(param, optimizer, values.detach(), times=2)
    changed = torch.tensor([0, -0.0, 3, math.inf, 1 + 2**-7]).repeat(200).bfloat16()
    copy_params([param], [changed])
    optimizer.param_groups[0]["lr"] = 0
    state = step_on(param, optimizer, values.detach())
    assert_equal(param.detach(), changed)
    assert_equal(state["master_weight"].bfloat16(), changed)


@pytest.mark.parametrize("state_dtype", SMALL)
def test_an_edit_of_some_elements_leaves_the_others(tmp_path, state_dtype):
    (values,) = make_params([(300_000,)], torch.bfloat16)
    param, optimizer = one_parameter(tmp_path, state_dtype, values.detach())
    expected = step_on(param, optimizer, values.detach(), times=2)
    for state in expected, optimizer.state[param]:
        for key in MOMENTS:
            state[key][1000:1300] = 2**-10
        state["master_weight"][1000:1300] = param[1000:1300].detach()
    assert_equal(optimizer.state_dict()["state"][0], expected)


@pytest.mark.parametrize(
    ("state_dtype", "size"), [("float32", 12), (torch.bfloat16, 6), ("int8", 3)]
)
def test_the_bytes_on_disk(tmp_path, state_dtype, size):
    ones = torch.ones(1 << 21, dtype=torch.bfloat16)
    param, optimizer = one_parameter(tmp_path, state_dtype, ones)
    step_on(param, optimizer, ones)
    store = optimizer._swap.store
    assert store.stats()["live_bytes"] / len(ones) == pytest.approx(size, rel=0.02)


def test_an_unknown_state_dtype_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"state_dtype must be one of .*'int8'.*not 'float16'"):
        AdamW(make_params([(1,)]), swap_dir=tmp_path, state_dtype="float16")
