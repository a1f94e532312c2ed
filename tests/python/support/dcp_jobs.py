"""What each rank runs in the DCP tests: python dcp_jobs.py FOLDER RANK."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from older_torch import SAVES_WITHOUT_COLLECTIVES
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from zip_support import randn

from tensorferry.dcp import Reader, Writer
from tensorferry.torch import load, save

RANKS = 2


def whole_state():
    return {"large": randn(601, 700), "small": randn(5, 3, seed=1), "one row": randn(1, 4)}


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))

    def sharded(axis, scale):
        return {
            name: distribute_tensor(scale * tensor, mesh, [Shard(axis)])
            for name, tensor in whole_state().items()
        }

    def check(path, reader, axis):
        state = sharded(axis, 0) | {"step": 0}
        dcp.load(state, storage_reader=reader(path))
        assert state.pop("step") == 7
        for name, tensor in whole_state().items():
            assert torch.equal(state[name].full_tensor(), tensor), (path, reader, axis, name)

    state = sharded(0, 1) | {"step": 7}
    ours, stock = folder / "not" / "yet" / "there", folder / "stock"
    dcp.save(sharded(1, 2), storage_writer=Writer(ours))
    dcp.async_save(state, storage_writer=Writer(ours)).result()
    dcp.save(state, storage_writer=dcp.FileSystemWriter(stock))
    for path, reader in [(ours, Reader), (ours, dcp.FileSystemReader), (stock, Reader)]:
        for axis in (0, 1):
            check(path, reader, axis)

    if SAVES_WITHOUT_COLLECTIVES:
        for scale in (2, 1):
            own = sharded(0, scale) | {"step": 7}
            dcp.save(own, storage_writer=Writer(folder / "local"), use_collectives=False)
        check(folder / "local", Reader, 0)
        check(folder / "local", dcp.FileSystemReader, 0)

    save(state, folder / f"{rank}.pt")
    assert torch.equal(load(folder / f"{rank}.pt")["large"].to_local(), state["large"].to_local())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
