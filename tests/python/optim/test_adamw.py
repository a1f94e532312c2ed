"""AdamW's steps against torch's."""

import errno
import functools
import os
import tempfile
import threading

import pytest
import torch
from adamw_support import (
    LEAST_MEMORY,
    assert_close,
    assert_equal,
    make_params,
    set_gradients,
    train,
)
from older_torch import needs
from support import count_descriptors, fork, missing

import tensorferry as ferry
from tensorferry.optim import AdamW, offload
from tensorferry.optim._adamw.bounce import gather, scatter


@pytest.fixture
def on_disk(tmp_path):
    return lambda params, **options: AdamW(
        params, **{"swap_dir": tmp_path, "memory_limit": LEAST_MEMORY} | options
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"maximize": True, "weight_decay": 0.0, "eps": 1e-3},
        {"lr": torch.tensor(0.02), "betas": (0.0, 0.0), "weight_decay": 0.3},
    ],
    ids=str,
)
def test_twenty_steps_match_torch(on_disk, options):
    ours, theirs = make_params(), make_params()
    options = {"lr": 0.01} | options
    train(on_disk(ours, **options), torch.optim.AdamW(theirs, **options), seeds=range(20))
    assert_close(ours, theirs)


def test_memory_limit_and_striping_change_no_bit(on_disk, tmp_path):
    (tmp_path / "second").mkdir()
    small, large = make_params(), make_params()
    striped = on_disk(large, memory_limit="1G", swap_dir=[tmp_path, tmp_path / "second"])
    train(on_disk(small), striped)
    assert_equal(small, large)


def test_groups_schedulers_closures_and_missing_gradients(on_disk):
    def run(make):
        params = make_params()
        params[5].requires_grad_(False)
        optimizer = make([{"params": params[:2], "amsgrad": True}, {"params": params[2:6]}])
        optimizer.add_param_group({"params": params[6], "weight_decay": 0.5, "maximize": True})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.01], total_steps=9)
        losses = []
        for step in range(8):
            params[5].requires_grad_(step > 3)

            def closure(step=step):
                optimizer.zero_grad()
                loss = sum((p + 5).square().sum() for i, p in enumerate(params) if (i + step) % 3)
                loss.backward()
                return loss

            losses.append(optimizer.step(closure).detach())
            schedule.step()
        return params, losses, [optimizer.state[param]["step"] for param in params]

    ours, theirs = run(on_disk), run(torch.optim.AdamW)
    assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1:], theirs[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_parameters_follow_float32_masters(on_disk, dtype):
    ours = make_params(dtype=dtype)
    masters = [param.detach().float().requires_grad_() for param in ours]
    optimizer = on_disk(ours, lr=1e-4)  # too little to move most 16-bit weights in one step
    train(optimizer, torch.optim.AdamW(masters, lr=1e-4), seeds=range(10))
    kept = [state["master_weight"] for state in optimizer.state_dict()["state"].values()]
    assert_close(kept, masters)
    assert_equal(ours, [master.to(dtype) for master in kept])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_weight_set_by_the_user_outranks_its_master(on_disk, dtype):
    (param,) = make_params([(65536,)], dtype)
    optimizer = on_disk([param])
    train(optimizer)
    everything = torch.arange(65536).to(torch.int16).view(dtype)
    param.data.copy_(everything)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer)
    torch.testing.assert_close(param.data, everything, rtol=0, atol=0, equal_nan=True)


@needs(hasattr(torch.Tensor, "grad_dtype"), "grad_dtype")
def test_float32_gradients_for_a_bfloat16_parameter(on_disk):
    (ours,) = make_params([(1001,)], torch.bfloat16)
    theirs = ours.detach().float().requires_grad_()
    ours.grad_dtype = torch.float32
    ours.grad = theirs.grad = torch.linspace(-1, 1, 1001)
    optimizer, reference = on_disk([ours]), torch.optim.AdamW([theirs])
    optimizer.step(), reference.step()
    assert_close(optimizer.state_dict()["state"][0]["exp_avg"], reference.state[theirs]["exp_avg"])


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_gradient_scaling_and_overflow(on_disk, unscale_first, fused):
    def run(make):
        params = make_params()
        optimizer = make(params, lr=0.01, eps=1.0)  # so that a gradient's scale matters
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params)).backward()
            if step == 3:
                params[4].grad[2] = torch.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[params[0]]["step"] == 5
        return params

    assert_close(run(functools.partial(on_disk, fused=fused)), run(torch.optim.AdamW))


def test_float16_gradients_are_unscaled_in_the_step(on_disk):
    (param,) = params = make_params([(4,)], torch.float16)
    optimizer, scaler = on_disk(params), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(param.float().sum()).backward()
    scaler.step(optimizer)
    assert_close(optimizer.state[param]["exp_avg"], torch.full((4,), 0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_parameters_take_the_route_of_a_gpu_and_give_the_same_bits(on_disk, dtype):
    plain = make_params([(900, 701), (5,), (8, 30, 40, 50), (70001,), (4, 4)], dtype)
    base = torch.zeros(140002, dtype=dtype)
    strided = [param.detach().clone() for param in plain]
    strided[0] = strided[0].t().contiguous().t()
    strided[2] = strided[2].contiguous(memory_format=torch.channels_last)
    strided[3] = base[::2].copy_(strided[3])
    optimizers = on_disk(plain), on_disk([param.requires_grad_() for param in strided])
    for seed in range(3):
        set_gradients(seed, plain, strided)
        strided[1].grad = torch._neg_view(-plain[1].grad)
        strided[4].grad = plain[4].grad.t().contiguous().t()
        for optimizer in optimizers:
            optimizer.step()
    assert_equal(strided, plain)
    assert not base[1::2].any()


def test_every_range_of_a_strided_tensor_is_found():
    source = torch.arange(48.0).view(2, 3, 1, 8)[..., ::2].permute(1, 2, 3, 0)
    for first in range(24):
        for end in range(first, 25):
            flat, target = torch.empty(end - first), torch.zeros(2, 3, 1, 4).permute(1, 2, 3, 0)
            gather(source, first, flat)
            scatter(target, first, flat)
            expected = torch.zeros(24)
            expected[first:end] = source.flatten()[first:end]
            assert torch.equal(target.flatten(), expected)


def test_thousands_of_tiny_parameters_share_requests(on_disk):
    ours, theirs = (make_params([(1 + i % 40,) for i in range(3000)]) for _ in range(2))
    optimizers = on_disk(ours, memory_limit="256M"), torch.optim.AdamW(theirs, foreach=True)
    train(*optimizers, seeds=[0])
    before = ferry._native.default_engine().stats()["device_requests"]
    train(*optimizers, seeds=[1])
    assert 0 < ferry._native.default_engine().stats()["device_requests"] - before <= 8
    assert_close(ours, theirs)


def test_a_step_moves_16_bytes_a_parameter_with_no_copy_and_skips_idle_ones(on_disk):
    params = make_params([(1 << 20,), (1 << 20,)])
    optimizer = on_disk(params)
    train(optimizer)
    params[1].grad = None
    before = ferry._native.default_engine().stats()
    optimizer.step()
    after = ferry._native.default_engine().stats()
    moved = {name: after[name] - before[name] for name in after}
    assert (moved["read_bytes"], moved["written_bytes"]) == (8 << 20, 8 << 20)
    assert moved["staged_bytes"] == 0


def test_deleting_a_state_starts_that_parameter_afresh(on_disk):
    ours, theirs = make_params(), make_params()
    optimizers = on_disk(ours, amsgrad=True), torch.optim.AdamW(theirs, amsgrad=True)
    train(*optimizers)
    del optimizers[0].state[ours[4]], optimizers[1].state[theirs[4]]
    train(*optimizers)
    assert_close(ours, theirs)


def test_autograd_notices_the_step(on_disk):
    (param,) = params = make_params([(4,)])
    loss = param.square().sum()
    train(on_disk(params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_steps_from_several_threads_take_turns(on_disk):
    ours, theirs = make_params(), make_params()
    set_gradients(0, ours, theirs)
    optimizer, reference = on_disk(ours), torch.optim.AdamW(theirs)
    threads = [threading.Thread(target=optimizer.step) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
        reference.step()
    assert_close(ours, theirs)


def test_a_forked_child_is_refused_and_the_parent_goes_on(on_disk):
    ours, theirs = make_params(), make_params()
    optimizers = on_disk(ours), torch.optim.AdamW(theirs)
    train(*optimizers)

    def child():
        with pytest.raises(RuntimeError, match="process that made it"):
            optimizers[0].step()

    fork(child)()
    train(*optimizers)
    assert_close(ours, theirs)


def test_dropping_the_optimizer_frees_its_files(on_disk, tmp_path):
    train(on_disk(make_params([(3,)])))
    descriptors = count_descriptors()
    optimizer = on_disk(make_params())
    train(optimizer)
    assert count_descriptors() > descriptors
    del optimizer
    assert count_descriptors() <= descriptors
    assert not os.listdir(tmp_path)


def test_a_missing_or_small_directory_fails_at_once(on_disk, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        on_disk(make_params(), swap_dir=tmp_path / "absent")
    huge = torch.empty(1 << 46, device="meta", requires_grad=True)
    with pytest.raises(OSError, match=r"\d{15}") as caught:
        on_disk([huge])
    assert (caught.value.errno, str(caught.value.filename)) == (errno.ENOSPC, str(tmp_path))

    optimizer = on_disk([*make_params(), huge.detach()])  # frozen, so it needs no room
    with pytest.raises(OSError, match="bytes"):
        optimizer.add_param_group({"params": huge})
    assert len(optimizer.param_groups) == 1


def test_a_directory_in_memory_gets_a_warning(on_disk):
    if not os.access("/dev/shm", os.W_OK):
        missing("/dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, pytest.warns(Warning, match=name):
        on_disk(make_params([(3,)]), swap_dir=name)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_arguments(on_disk):
    params = make_params([(3,)])
    for options, error, words in [
        ({"lr": -1.0}, ValueError, "learning rate"),
        ({"memory_limit": "lots"}, ValueError, "memory_limit"),
        ({"memory_limit": 1.5}, TypeError, "memory_limit"),
        ({"capturable": True}, ValueError, "capturable"),
    ]:
        with pytest.raises(error, match=words):
            on_disk(params, **options)
    with pytest.raises(TypeError, match=r"float64.*offload"):
        on_disk(make_params([(3,)], torch.float64))
    with pytest.raises(ValueError, match="twice"):
        on_disk(params * 2)


def test_a_refused_step_changes_nothing(on_disk):
    ours, theirs = make_params(), make_params()
    optimizer, reference = on_disk(ours), torch.optim.AdamW(theirs)
    train(optimizer, reference)
    last, group = ours[-1], optimizer.param_groups[0]
    values = last.data

    group["lr"] = float("nan")
    with pytest.raises(ValueError, match="learning rate must be finite"):
        optimizer.step()
    group["lr"] = 1e-3
    last.grad = last.grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    last.grad = torch.ones_like(last)
    last.data = torch.ones(70000)
    with pytest.raises(ValueError, match="gradient of shape"):
        optimizer.step()
    last.grad = torch.ones_like(last)
    with pytest.raises(ValueError, match="70000 elements, and its state 65536"):
        optimizer.step()
    last.data = values
    last.grad = torch.ones_like(last)
    last.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        optimizer.step()

    train(optimizer, reference)
    assert_close(ours, theirs)


def test_a_failed_copy_back_stops_training(on_disk):
    overlapping = torch.zeros(1).expand(5).requires_grad_()
    optimizer = on_disk([*make_params(), overlapping])
    with pytest.raises(RuntimeError, match="single memory location"):
        train(optimizer)
    with pytest.raises(RuntimeError, match="half updated"):
        optimizer.step()


@pytest.mark.parametrize("cause", ["rate", "hook"])
def test_a_step_that_raises_leaves_no_scale_behind(on_disk, cause):
    (param,) = params = make_params([(4,)])
    optimizer, scaler = on_disk(params, fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    optimizer.param_groups[0]["lr"] = float("nan")
    with (
        optimizer.register_step_pre_hook(lambda *_: float("x") if cause == "hook" else None),
        pytest.raises(ValueError, match=r"learning rate|convert"),
    ):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 0.1
    scaler.step(optimizer)
    assert_close(optimizer.state_dict()["state"][0]["exp_avg"], torch.full((4,), 0.1))


def test_a_groups_option_that_would_be_ignored_is_refused(on_disk):
    params = make_params([(3,)])
    for key, value in [("decoupled_weight_decay", False), ("differentiable", True)]:
        with pytest.raises(ValueError, match=key):
            on_disk([{"params": params, key: value}])
    optimizer = on_disk(params)
    optimizer.param_groups[0]["decoupled_weight_decay"] = False
    with pytest.raises(ValueError, match="decoupled"):
        train(optimizer)


def test_a_read_only_directory_fails_at_once(on_disk, tmp_path):
    params = make_params([(3,)])
    plain = torch.optim.Adam(params)
    (tmp_path / "locked").mkdir(0o555)

    def construct():
        os.chdir(tmp_path)
        os.chmod(".", 0o755)
        if os.geteuid() == 0:
            os.seteuid(65534)  # root may write anywhere
        with pytest.raises(PermissionError, match="locked"):
            on_disk(params, swap_dir="locked")
        with pytest.raises(PermissionError, match="locked"):
            offload(plain, "locked")

    fork(construct)()
