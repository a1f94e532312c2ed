"""A large state_dict(), and a large checkpoint of one, are plain tensors that a file backs."""

import copy
import errno
import gc
import os
import pickle
from pathlib import Path

import pytest
import torch
from adamw_support import assert_close, assert_equal, make_params, params_of, train
from support import require

import tensorferry as ferry
import tensorferry.torch as ft
from tensorferry import dcp as ferry_dcp
from tensorferry._disk import tensor as disk_tensor
from tensorferry._disk.mapped import view_in_file
from tensorferry.optim import AdamW, offload
from tensorferry.torch._zip import mapped as zip_mapped

MAKERS = {
    "AdamW": lambda params, folder: AdamW(params, swap_dir=folder, memory_limit="1M"),
    "offload": lambda params, folder: offload(torch.optim.AdamW(params), folder, "1M"),
}


@pytest.fixture(autouse=True)
def a_megabyte_is_large(monkeypatch):
    for module in (disk_tensor, zip_mapped):
        monkeypatch.setattr(module, "LARGEST_IN_MEMORY", 1 << 20)


def all_kinds():
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return [*make_params(), image.requires_grad_(), *make_params([(33, 7)], torch.bfloat16)]


@pytest.fixture(params=MAKERS)
def optimizer(request, tmp_path):
    (tmp_path / "swap").mkdir()
    made = MAKERS[request.param](all_kinds(), tmp_path / "swap")
    train(made, seeds=[0])
    return made


def values_of(optimizer):
    return {
        at: {key: torch.empty_like(each).copy_(each) for key, each in optimizer.state[p].items()}
        for at, p in enumerate(params_of(optimizer))
    }


def largest(state_dict):
    return state_dict["state"][0]["exp_avg"]


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *_, name = [*line.split(maxsplit=5), ""][:6]
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return name if name.startswith("/") else None


def test_it_is_a_snapshot_in_swap_dir_that_goes_with_its_tensors(optimizer, tmp_path):
    expected, saved = values_of(optimizer), optimizer.state_dict()
    train(optimizer, seeds=[1])
    torch.testing.assert_close(saved["state"], expected, rtol=0, atol=0, check_stride=True)
    name = file_behind(largest(saved))
    assert name.startswith(f"{tmp_path}/swap/") and names_in(tmp_path / "swap") == []
    del saved
    gc.collect()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert name not in links and name not in Path("/proc/self/maps").read_text()


def names_in(folder):
    return [path.name for path in folder.iterdir()]


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_it_goes_wherever_a_plain_tensor_does(optimizer, tmp_path):
    expected, saved = values_of(optimizer), optimizer.state_dict()
    assert {type(each) for state in saved["state"].values() for each in state.values()} == {
        torch.Tensor
    }
    torch.save(saved, tmp_path / "stock.pt")
    for twin in (torch.load(tmp_path / "stock.pt"), pickle.loads(pickle.dumps(saved))):
        assert_equal(twin["state"], expected)
    assert_equal(copy.deepcopy(saved)["state"], expected)
    stock = require("safetensors.torch")
    assert_equal(stock.load(stock.save(saved["state"][0])), expected[0])

    plain = torch.optim.AdamW([p.detach().clone().requires_grad_() for p in params_of(optimizer)])
    plain.load_state_dict(saved)
    train(optimizer, plain, seeds=[1])
    assert_close(params_of(plain)[:-1], params_of(optimizer)[:-1])


@pytest.mark.parametrize("edited", [False, True])
def test_savers_and_loading_see_its_values_of_the_moment(optimizer, edited, tmp_path):
    expected, saved = values_of(optimizer), optimizer.state_dict()
    if edited:  # Through NumPy, so torch does not know.
        largest(saved).numpy()[450, 3] = expected[0]["exp_avg"][450, 3] = 7
    assert largest(saved).sum() == expected[0]["exp_avg"].sum()
    assert (view_in_file(largest(saved)) is None) == edited

    train(optimizer, seeds=[1])
    optimizer.load_state_dict(saved)
    assert_equal(values_of(optimizer), expected)
    saved["part"] = largest(saved)[5:9].t()
    ft.save(saved, tmp_path / "now.pt")
    saving = ft.async_save(saved, tmp_path / "later.pt")
    largest(saved).zero_()
    saving.result()
    for name in ("now.pt", "later.pt"):
        found = torch.load(tmp_path / name)
        assert_equal([found["state"], found["part"]], [expected, expected[0]["exp_avg"][5:9].t()])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_saves_it_and_loads_into_it(optimizer, tmp_path):
    dcp, expected = require("torch.distributed.checkpoint"), values_of(optimizer)
    dcp.save(optimizer.state_dict(), storage_writer=ferry_dcp.Writer(tmp_path / "dcp"))
    train(optimizer, seeds=[1])
    loaded = optimizer.state_dict()
    states = loaded["state"]
    dcp.load({"state": states}, storage_reader=ferry_dcp.Reader(tmp_path / "dcp"))
    optimizer.load_state_dict(loaded)
    assert_equal(values_of(optimizer), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_snapshot_of_it_stays_in_the_file_and_keeps_its_values(optimizer, tmp_path):
    dcp, expected = require("torch.distributed.checkpoint"), values_of(optimizer)
    saved, writer = optimizer.state_dict(), ferry_dcp.Writer(tmp_path / "dcp")
    saved["state"][1]["exp_avg"].fill_(7)
    expected[1]["exp_avg"].fill_(7)
    saved = {"part": largest(saved)[5:9].t(), "other": saved["state"][0]["exp_avg_sq"][3:]} | saved
    staged, saving = writer.stage(saved), dcp.async_save(saved, storage_writer=writer)
    largest(saved).zero_()
    del saved
    saving.result()
    assert view_in_file(staged["part"])
    assert_equal(staged["part"], expected[0]["exp_avg"][5:9].t())
    assert_equal(staged["other"], expected[0]["exp_avg_sq"][3:])
    staged["part"].zero_()  # As a planner might.
    assert_equal(staged["state"], expected)
    train(optimizer, seeds=[1])
    dcp.load({"state": (loaded := values_of(optimizer))}, checkpoint_id=tmp_path / "dcp")
    assert_equal(loaded, expected)


@pytest.mark.parametrize("names", [["exp_avg"], ["exp_avg", "exp_avg_sq"]])
def test_a_cached_snapshot_copies_what_has_left_the_file(optimizer, names, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)  # That needs a GPU.
    writer = ferry_dcp.Writer(tmp_path / "dcp", cache_staged_state_dict=True)
    state = optimizer.state_dict()["state"][0]
    saved = {name: state[name] for name in names}
    writer.stage(saved)
    saved["exp_avg"].fill_(1)
    staged = writer.stage(saved)
    saved["exp_avg"].fill_(2)
    assert (staged["exp_avg"] == 1).all()


@pytest.mark.parametrize("call", ["os.posix_fallocate", "tensorferry._disk.mapped.Batcher.drain"])
def test_without_room_it_is_in_memory(optimizer, call, tmp_path, monkeypatch, switch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(call, full)
    with pytest.warns(RuntimeWarning, match="swap_dir can't take a copy.*No space left"):
        saved = optimizer.state_dict()
    torch.save.__wrapped__(saved, tmp_path / "state.pt")
    with pytest.warns(RuntimeWarning, match="state.pt is loaded into memory.*No space left"):
        loaded = torch.load(tmp_path / "state.pt")
    assert_equal([saved["state"], loaded["state"]], [values_of(optimizer)] * 2)


@pytest.mark.parametrize("save", [torch.save, ft.save])
def test_a_loaded_checkpoint_is_mapped_and_outlives_its_file(optimizer, save, tmp_path, switch):
    save({"optimizer": optimizer.state_dict()}, path := tmp_path / "state.pt")
    loaded, direct = torch.load(path)["optimizer"], ft.load(path)["optimizer"]
    path.write_bytes(b"")
    assert file_behind(largest(loaded)).startswith(f"{tmp_path}/swap/")
    assert file_behind(largest(direct)) is None
    assert_equal([loaded["state"], direct["state"]], [values_of(optimizer)] * 2)


@pytest.mark.parametrize("refusal", [None, errno.EOPNOTSUPP, errno.EROFS])
def test_with_no_swap_dir_the_copy_stays_off_buckets(refusal, tmp_path, monkeypatch, switch):
    def open_on_the_mount(path, flags, *args, real=os.open, **kwargs):
        if refusal and str(path).startswith(str(mount)):
            assert not flags & os.O_CREAT
            raise OSError(refusal, os.strerror(refusal))
        return real(path, flags, *args, **kwargs)

    (mount := tmp_path / "mount").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    torch.save({"param_groups": [], "state": (state := torch.randn(1 << 19))}, mount / "a.pt")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(zip_mapped, "folders_in_use", list)  # Those of other tests.
    monkeypatch.setattr(os, "open", open_on_the_mount)
    loaded = torch.load(mount / "a.pt")["state"]
    assert file_behind(loaded).startswith(f"{temporary if refusal else mount}/")
    assert torch.equal(loaded, state) and names_in(mount) + names_in(temporary) == ["a.pt"]


def test_a_damaged_checkpoint_is_refused(optimizer, tmp_path, switch):
    ft.save(optimizer.state_dict(), path := tmp_path / "state.pt")
    with open(path, "r+b") as file:
        file.seek(1 << 20)
        file.write(b"oops")
    with pytest.raises(ferry.ChecksumError, match="exp_avg"):
        torch.load(path)


def test_small_states_and_other_checkpoints_stay_in_memory(tmp_path, switch):
    small = AdamW(make_params([(9, 9)]), swap_dir=tmp_path)
    train(small)
    ft.save(small.state_dict(), tmp_path / "small.pt")
    ft.save(torch.ones(1 << 20), tmp_path / "weights.pt")
    tensors = [largest(small.state_dict()), largest(torch.load(tmp_path / "small.pt"))]
    assert not any(map(file_behind, [*tensors, torch.load(tmp_path / "weights.pt")]))
