"""Transfers, the store, saves and optimizer steps on local file systems other than our own."""

import os
import random

import pytest
from fork_server import in_forked_process
from mounts import formatted, needs_mounts
from saves import do_everything
from shared_writes import check_shared_writes
from support import BACKENDS, KIB, MIB, noise

import tensorferry as ferry


@pytest.fixture(params=["ext3", "ext4", "xfs", "btrfs"])
def file_system(request):
    needs_mounts("losetup", f"mkfs.{request.param}")
    return request.param


def check_transfers(folder, backend):
    """Any address, length and offset, against a model. Aligned bulk goes straight to the drive."""
    chance, model, path = random.Random(0), bytearray(), folder / "transfers"
    with ferry.Engine(backend=backend) as engine, ferry.File(path, "w", engine=engine) as file:
        for seed in range(30):
            size = chance.choice([1, 511, 512, 4096, 4097, 70_001, 300 * KIB])
            offset = chance.randrange(MIB) // (grain := chance.choice([1, 512, 4096])) * grain
            source = memoryview(ferry.empty(size + 512))[chance.choice([0, 1, 512]) :][:size]
            source[:] = noise(size, seed)
            file.write(source, offset)
            model.extend(bytes(max(0, offset - len(model))))
            model[offset : offset + size] = source
            start = chance.randrange(len(model))
            file.read(found := bytearray(len(model) - start), start).wait()
            assert found == model[start:]
        file.sync()
        assert path.read_bytes() == model
        before = engine.stats()["zero_copy_bytes"]
        file.write(ferry.empty(MIB), 0).wait()
        assert engine.stats()["zero_copy_bytes"] == before + MIB
    path.unlink()


def check_store(folder):
    """Deleting punches holes, and later values go into them."""
    with ferry.Store(folder) as store:
        store.reserve(MIB)
        kept = {}
        for size in (MIB, 3001, MIB):
            for index in range(10):
                kept[size, index] = noise(size, len(kept))
                store.put((size, index), kept[size, index]).wait()
            held = store.stats()["disk_bytes"]
            for index in range(8):
                del store[size, index], kept[size, index]
            assert size < MIB or store.stats()["disk_bytes"] < held - 4 * MIB
        for key, value in kept.items():
            store.get(key, found := bytearray(len(value))).wait()
            assert found == value


@pytest.mark.parametrize("sector_size", [512, 4096])
@in_forked_process
def test_everything_works(tmp_path, file_system, sector_size):
    with formatted(tmp_path, file_system, 320, sector_size) as folder:
        for backend in BACKENDS:
            check_transfers(folder, backend)
        check_shared_writes([folder, folder], folder, rounds=3)
        check_store(folder)
        assert set(os.listdir(folder)) <= {"lost+found"}
        for edition in (1, 2):
            do_everything(folder, edition)
