"""Every saver, given DiskTensors."""

import errno
import warnings
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from disk_support import in_memory, on_disk, use_tiny_pieces
from support import MIB, in_new_process, memory_status

import tensorferry as ferry
import tensorferry.torch as ft
from tensorferry._disk.store import Swap
from tensorferry._formats.zip import writer as zip_writer
from tensorferry.dcp import Reader, Writer
from tensorferry.torch._zip import saving as _zip_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def with_writer(tensors, path):
    with ferry.Writer(path) as out:
        for tensor in tensors.values():
            assert out.write(tensor) == tensor.nbytes


def one_by_one(tensors, path):
    path.mkdir()
    for name, tensor in tensors.items():
        ferry.write(path / name, tensor)


def dcp_in_the_background(tensors, path):
    return dcp.async_save(tensors, storage_writer=Writer(path))


def from_bytes(data, like):
    sizes = [tensor.nbytes for tensor in like.values()]
    parts = torch.tensor(list(data), dtype=torch.uint8).split(sizes)
    pairs = zip(like.items(), parts, strict=True)
    return {name: part.clone().view(t.dtype).view(t.shape) for (name, t), part in pairs}


def from_dcp(path, like):
    found = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    dcp.load(found, checkpoint_id=path)
    return found


def from_zip(path, _):
    assert zipfile.ZipFile(path).testzip() is None
    return torch.load(path)


def from_safetensors(path, _):
    ferry.verify(path)
    return safetensors.torch.load_file(path)


# The file's name, how to save it, and how others read it.
SAVERS = {
    "save": ("a.pt", ft.save, from_zip),
    "save_file": ("a", ft.save_file, from_safetensors),
    "async zip": ("a.pt", lambda *both: ft.async_save(*both).result(), from_zip),
    "async safetensors": ("a.safetensors", lambda *b: ft.async_save(*b).result(), from_safetensors),
    "dcp": ("a", lambda tensors, path: dcp.save(tensors, storage_writer=Writer(path)), from_dcp),
    "async dcp": ("a", lambda *both: dcp_in_the_background(*both).result(), from_dcp),
    "Writer": ("a", with_writer, lambda path, like: from_bytes(path.read_bytes(), like)),
    "write": (
        "a",
        one_by_one,
        lambda path, like: from_bytes(b"".join((path / n).read_bytes() for n in like), like),
    ),
}


def variety(place):
    whole = place(torch.arange(600.0).view(20, 30))
    image = torch.arange(720).view(2, 3, 10, 12).to(memory_format=torch.channels_last)
    return {
        "whole": whole,
        "in memory": torch.arange(500.0),
        "transposed": whole.t(),
        "columns": whole[3:, 1::2],
        "channels_last": place(image),
        "bf16": place(torch.arange(301, dtype=torch.bfloat16))[1:],
        "conjugate": place(torch.arange(99) * (1 + 2j)).conj(),
        "scalar": whole[1, 1],
        "empty": whole[:0],
    }


@pytest.fixture
def swap(tmp_path):
    return Swap(tmp_path, "1M")


@pytest.mark.parametrize("saver", SAVERS)
def test_the_stock_readers_find_the_values(saver, swap, tmp_path, monkeypatch):
    use_tiny_pieces(monkeypatch)
    for module in (zip_writer, _zip_save):
        monkeypatch.setattr(module, "LARGE", 500)
    name, save, read = SAVERS[saver]
    save(variety(lambda values: on_disk(values, swap)), tmp_path / name)
    expected = {name: each.resolve_conj() for name, each in variety(lambda same: same).items()}
    torch.testing.assert_close(read(tmp_path / name, expected), expected, rtol=0, atol=0)


def test_a_zip_keeps_strides_and_ties(swap, path):
    tensor = on_disk(torch.rand(300, 400), swap)
    ft.save([tensor, tensor.detach(), tensor[:200].t()], path)
    first, tied, transposed = ft.load(path)
    assert type(first) is torch.Tensor
    assert first.data_ptr() == tied.data_ptr()
    assert transposed.stride() == (1, 400)
    assert torch.equal(transposed, tensor[:200].t())


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_async_save_takes_a_snapshot(swap, tmp_path, name):
    tensor = on_disk(torch.ones(MIB), swap)
    saving = ft.async_save({"x": tensor}, tmp_path / name)
    tensor.zero_()
    saving.result()
    assert (ft.load if name == "a.pt" else ft.load_file)(tmp_path / name)["x"].sum() == MIB
    assert swap.store.stats()["live_bytes"] == tensor.nbytes


def test_dcp_takes_its_snapshot_on_disk(swap, path):
    tensor = on_disk(torch.ones(MIB), swap)
    staged = Writer(path).stage({"state": [{"x": tensor, "step": 3}], "none": None})
    tensor.zero_()
    copy = staged["state"][0].pop("x")
    assert type(copy) is ft.DiskTensor
    assert copy.sum() == MIB
    assert staged == {"state": [{"step": 3}], "none": None}


def test_reads_and_other_transfers_take_one_too(swap, tmp_path, path):
    values = torch.arange(1000.0)
    tensor = on_disk(values, swap)
    with ferry.File(path, "w") as file:
        file.write(tensor).wait()
    ferry.read(path, tensor.zero_())
    assert torch.equal(in_memory(tensor), values)
    dcp.save({"x": values * 2}, storage_writer=Writer(tmp_path / "dcp"))
    dcp.load({"x": tensor}, storage_reader=Reader(tmp_path / "dcp"))
    assert torch.equal(in_memory(tensor), values * 2)


@pytest.mark.slow
@in_new_process
def test_memory_is_bounded_and_a_failed_read_saves_nothing(tmp_path, device):
    warnings.filterwarnings("ignore", "torch.distributed is")
    small = on_disk(torch.ones(MIB), Swap(tmp_path, "16M"))
    large = small.expand(32, MIB).contiguous()
    for saver, (name, save, _) in SAVERS.items():
        save({"x": small}, tmp_path / f"small {saver} {name}")
        Path("/proc/self/clear_refs").write_text("5")
        before = memory_status("VmRSS")
        save({"x": large}, tmp_path / f"{saver} {name}")
        assert memory_status("VmHWM") - before <= 64 * MIB, saver
        for file in tmp_path.rglob("*"):
            file.unlink() if file.is_file() else None

    device.errno, device.bad_offset = errno.EIO, 100 * MIB
    with pytest.raises(OSError, match="cannot read"):
        ft.save(large, tmp_path / "failed")
    out = ferry.Writer(tmp_path / "failed")
    with pytest.raises(OSError, match="cannot read"):
        out.write(large)
    out.close()
    assert not (tmp_path / "failed").exists()
