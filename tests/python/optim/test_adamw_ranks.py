"""AdamW under DDP and FSDP2, with two gloo processes that share a swap directory."""

import datetime
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from adamw_support import assert_close, assert_equal
from older_torch import let_fsdp_run_on_cpus
from support import run_two_ranks

from tensorferry.optim import AdamW


def make_model():
    torch.manual_seed(0)
    # 301 rows split unevenly, and the last layer's one row leaves a rank with empty shards.
    return torch.nn.Sequential(torch.nn.Linear(500, 301), torch.nn.Tanh(), torch.nn.Linear(301, 1))


def train(model, optimizer, seeds=range(3)):
    for seed in seeds:
        torch.manual_seed(2 * seed + dist.get_rank())
        optimizer.zero_grad()
        (model(torch.randn(8, 500)) - 1).square().mean().backward()
        optimizer.step()


def pair(wrap, directory):
    """A model with each kind of optimizer. The large eps keeps rounding from growing."""
    ours, theirs = wrap(make_model()), wrap(make_model())
    return (
        (ours, AdamW(ours.parameters(), eps=1e-4, swap_dir=directory, memory_limit="1M")),
        (theirs, torch.optim.AdamW(theirs.parameters(), eps=1e-4)),
    )


def check_ddp(directory):
    runs = pair(torch.nn.parallel.DistributedDataParallel, directory)
    for run in runs:
        train(*run)
    ours, theirs = (torch.nn.utils.parameters_to_vector(m.parameters()).detach() for m, _ in runs)
    assert_close(ours, theirs)
    first_ranks = ours.clone()
    dist.broadcast(first_ranks, 0)
    assert_equal(ours, first_ranks)


def check_fsdp(directory):
    from torch.distributed.checkpoint import state_dict as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    let_fsdp_run_on_cpus()
    mesh = init_device_mesh("cpu", (2,))
    runs = pair(lambda model: fully_shard(model, mesh=mesh), directory)
    (model, ours), (other_model, theirs) = runs

    def train_and_compare(seeds):
        for run in runs:
            train(*run, seeds)
        assert_close(*([param.full_tensor() for param in m.parameters()] for m, _ in runs))

    train_and_compare([0, 1, 2])
    for each in (ours, theirs):
        each.state[each.param_groups[0]["params"][0]]["exp_avg"].mul_(0.5)
    norms = [next(iter(each.state.values()))["exp_avg"].norm() for each in (ours, theirs)]
    assert_close(*(norm.full_tensor() for norm in norms))
    state, other_state = ours.state_dict(), theirs.state_dict()
    assert state["state"][0]["exp_avg"].to_local().shape == (151 - dist.get_rank(), 500)
    ours.load_state_dict(other_state)
    theirs.load_state_dict(state)
    train_and_compare([3])

    path = directory / f"rank{dist.get_rank()}.safetensors"
    ours.save_state(path)
    assert path.stat().st_size < 0.55 * 8 * sum(param.numel() for param in model.parameters())
    dist.barrier()
    with pytest.raises(ValueError, match="shards of rank"):
        ours.load_state(directory / f"rank{1 - dist.get_rank()}.safetensors")
    ours.state.clear()
    ours.load_state(path)
    train_and_compare([4])

    whole = dcp.StateDictOptions(full_state_dict=True)
    for options in None, whole, dcp.StateDictOptions(flatten_optimizer_state_dict=True):
        saved = dcp.get_optimizer_state_dict(other_model, theirs, options=options)
        dcp.set_optimizer_state_dict(model, ours, saved, options=options)
        train_and_compare([5])

    unsharded = theirs.state_dict()
    unsharded["state"] = {
        position: {key: x if key == "step" else x.full_tensor() for key, x in state.items()}
        for position, state in unsharded["state"].items()
    }
    ours.load_state_dict(unsharded)
    train_and_compare([6])

    param = next(model.parameters())
    version = param._version
    ours.step()
    assert param._version > version

    # As under CPUOffloadPolicy, the shards are not on the mesh's kind of device.
    mesh._device_type = "meta"
    assert ours.state_dict()["state"][0]["exp_avg"].to_local().is_cpu


def run_rank(rank, directory):
    directory = Path(directory)
    dist.init_process_group(
        "gloo",
        init_method=(directory / "rendezvous").as_uri(),
        rank=int(rank),
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    check_ddp(directory)
    check_fsdp(directory)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    run_two_ranks("test_adamw_ranks", tmp_path)
