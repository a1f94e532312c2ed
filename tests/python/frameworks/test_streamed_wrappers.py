"""Wrappers that can't work with streamed weights say so, and leave the model as it was."""

import os
import warnings

import pytest
from support import in_new_process, require

torch = require("torch")

import torch.distributed as dist  # noqa: E402
from stream_support import layers, twins  # noqa: E402
from torch import nn  # noqa: E402

X = torch.linspace(-1, 1, 512).view(2, 256)


def join_group(folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=1, rank=0)


def assert_refused(name, wrap, folder):
    resident, model = twins(layers, folder, swap_dir=folder)
    with pytest.raises(TypeError, match=f"^{name} can't wrap streamed weights"):
        wrap(model)
    for each in (model, resident):
        each(X).sum().backward()
    assert torch.equal(model[0][0].weight.grad, resident[0][0].weight.grad)
    with warnings.catch_warnings(action="ignore"):  # One rank is too few to shard over.
        wrap(resident)


@in_new_process
def test_the_wrappers_of_torch(tmp_path):
    join_group(tmp_path)
    assert_refused("DataParallel", nn.DataParallel, tmp_path)
    assert_refused("DistributedDataParallel", nn.parallel.DistributedDataParallel, tmp_path)

    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    mesh, cpu = dist.init_device_mesh("cpu", (1,)), torch.device("cpu")
    for name, wrap in (
        ("FullyShardedDataParallel", lambda m: FullyShardedDataParallel(m, device_id=cpu)),
        ("fully_shard", lambda m: fully_shard(m, mesh=mesh)),
        ("fully_shard", lambda m: fully_shard([m[1], m[2]], mesh=mesh)),
    ):
        assert_refused(name, wrap, tmp_path)
    dist.destroy_process_group()


@in_new_process
def test_deepspeed(tmp_path):
    os.environ.update(DS_ACCELERATOR="cpu", CXX="false", TORCH_EXTENSIONS_DIR=str(tmp_path))
    deepspeed = require("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    join_group(tmp_path)

    def wrap(model):
        deepspeed.initialize(model=model, config={"train_batch_size": 1})

    assert_refused("DeepSpeedEngine", wrap, tmp_path)
    dist.destroy_process_group()
