"""offload() under faults, in bounded memory, and on two ranks. Each process imports torch anew."""

import errno
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import GIB, MIB, fork, in_new_process, memory_status, require, run_python

torch = require("torch")

from older_torch import let_fsdp_run_on_cpus  # noqa: E402
from test_offload import KINDS, assert_identical, build, make_params, params_of, train  # noqa: E402

from tensorferry._disk.sharding import local_shard  # noqa: E402
from tensorferry.optim import offload  # noqa: E402


@in_new_process
def test_a_step_that_ends_early_is_followed_by_refusals(device, tmp_path, path):
    plain, swapped = build("RMSprop"), offload(build("RMSprop"), tmp_path, "64K")
    train(plain, range(2))
    train(swapped, range(2))
    swapped.save_state(path)
    saved = path.read_bytes()

    def check_refusal_and_recover(cause):
        for use in (swapped.step, swapped.state_dict, lambda: swapped.save_state(path)):
            with pytest.raises(RuntimeError, match=f"half updated, because .* with {cause}"):
                use()
        assert path.read_bytes() == saved
        swapped.load_state(path)
        for param, sound in zip(params_of(swapped), params_of(plain), strict=True):
            param.detach().copy_(sound)
        assert_identical(swapped, plain)

    device.errno = errno.EIO
    with pytest.raises(OSError, match="cannot read") as caught:
        train(swapped, [3])
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(tmp_path))
    device.errno = 0
    check_refusal_and_recover("OSError")

    # Here only a write fails, which is the last thing that a step does.
    (tmp_path / "lone").mkdir()  # The device fails at offset 0, so it needs files of its own.
    lone = offload(KINDS["SGD"](make_params([(9,)])), tmp_path / "lone")
    params_of(lone)[0].grad = torch.ones(9)
    device.errno = errno.EIO
    with pytest.raises(OSError, match="cannot write"):
        lone.step()
    device.errno = 0
    with pytest.raises(RuntimeError, match="half updated"):
        lone.step()

    def interrupt():
        device.wait_until_busy()
        os.kill(os.getpid(), signal.SIGINT)
        threading.Timer(0.2, setattr, (device, "stalled", False)).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    device.stalled = True
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        train(swapped, [3])
    check_refusal_and_recover("KeyboardInterrupt")

    # A save that fails costs neither the old file nor the state.
    device.fsync_errno = errno.ENOSPC
    with pytest.raises(OSError):
        swapped.save_state(path)
    assert path.read_bytes() == saved

    def step_in_child():
        with pytest.raises(RuntimeError, match="belongs to the process"):
            swapped.step()

    fork(step_in_child)()
    train(plain, [2, 3])
    train(swapped, [2, 3])
    assert_identical(swapped, plain)


@pytest.mark.slow
@in_new_process
def test_memory_is_bounded(tmp_path, path):
    # Parameters that share their memory and their gradient make much state from little.
    values, gradient = torch.ones(2 * MIB), torch.ones(2 * MIB)
    params = [values.detach().requires_grad_() for _ in range(GIB // (4 * values.nbytes))]
    for param in params:
        param.grad = gradient
    optimizer, limit = torch.optim.Adam(params), 32 * MIB
    train(build("foreach Adam"), [0])

    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    swapped = offload(optimizer, tmp_path, limit)
    swapped.step()
    swapped.step()
    swapped.save_state(path)
    swapped.load_state(path)
    assert path.stat().st_size > GIB // 2
    state_and_temporaries = 4 * values.nbytes
    grown = memory_status("VmHWM") - before
    assert grown <= limit + 64 * MIB + state_and_temporaries, f"{grown / MIB:.0f} MiB"


class RowScaled(torch.optim.Optimizer):
    """Its state has another shape than the parameter, and for some is not sharded like it."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for param in params_of(self):
            state, rows = self.state[param], param.grad.square().sum(-1, keepdim=True)
            state["rows"] = state["rows"] + rows if state else rows
            local_shard(param).sub_(local_shard(param.grad) / (local_shard(state["rows"]) + 99))


SHARDED_KINDS = {"SGD": KINDS["SGD"], "Adam": KINDS["foreach Adam"], "rows": RowScaled}


def run_rank(rank, directory):
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )
    from torch.distributed.fsdp import fully_shard

    let_fsdp_run_on_cpus()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)
    mesh = distributed.init_device_mesh("cpu", (2,))

    def make(parallel, name):
        torch.manual_seed(0)
        # Shards are uneven, and one of the last layer's is empty.
        model = torch.nn.Sequential(torch.nn.Linear(300, 501), torch.nn.Linear(501, 1))
        if parallel == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=mesh)
        return model, (KINDS | SHARDED_KINDS)[name](model.parameters())

    def fit(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(10 * step + rank)
            optimizer.zero_grad()
            model(torch.randn(4, 300)).square().mean().backward()
            optimizer.step()

    for parallel, name in [("ddp", "RMSprop"), *(("fsdp", n) for n in SHARDED_KINDS)]:
        plain_model, plain = make(parallel, name)
        model, inner = make(parallel, name)
        swapped = offload(inner, directory, "64K")
        fit(plain_model, plain, range(4))
        fit(model, swapped, range(2))
        swapped.save_state(directory / f"rank{rank}")
        distributed.barrier()
        if parallel == "fsdp":
            with pytest.raises(ValueError, match=f"of rank {1 - rank} of 2, not"):
                swapped.load_state(directory / f"rank{1 - rank}")
        swapped.load_state(directory / f"rank{rank}")
        fit(model, swapped, [2])
        set_optimizer_state_dict(model, swapped, get_optimizer_state_dict(model, swapped))
        fit(model, swapped, [3])
        for ours, theirs in zip(params_of(swapped), params_of(plain), strict=True):
            assert torch.equal(local_shard(ours), local_shard(theirs)), (parallel, name)
        if name == "Adam":
            for ours, theirs in zip(swapped.state.values(), plain.state.values(), strict=True):
                assert torch.equal(ours["exp_avg"].full_tensor(), theirs["exp_avg"].full_tensor())
        if name == "SGD":
            whole = sum(param.numel() * 4 for param in params_of(swapped))
            assert 0.45 < swapped._swap.store.stats()["live_bytes"] / whole < 0.55
        del swapped, inner  # The next one shares its files.
        gc.collect()
        distributed.barrier()
    distributed.destroy_process_group()


def test_two_ranks_with_ddp_and_fsdp(tmp_path):
    code = """
        import pathlib, sys
        from test_offload_processes import run_rank
        run_rank(int(sys.argv[1]), pathlib.Path(sys.argv[2]))
        """
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda r: run_python(code, r, tmp_path, OMP_NUM_THREADS="1"), [0, 1]))
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(rank.stderr for rank in ranks)
