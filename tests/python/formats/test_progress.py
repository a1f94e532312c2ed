"""Saves and loads tell a function or a tqdm how far they have got."""

import io
import json
import pickle

import pytest
from support import MIB, require

import tensorferry as ferry
import tensorferry.numpy
from tensorferry._io import progress as _progress

torch, dcp = require("torch"), require("torch.distributed.checkpoint")
ours, our_dcp, optim = (require(f"tensorferry.{name}") for name in ("torch", "dcp", "optim"))

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SIZE = 3 * MIB


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """By name: a save or a load that takes `progress`, and how many times it moves the state."""
    monkeypatch.setattr(_progress, "_INTERVAL_S", 0)
    model = torch.nn.ParameterList([torch.ones(SIZE // 12) for _ in range(3)])
    state = model.state_dict()
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    adamw = optim.AdamW(model.parameters(), swap_dir=tmp_path)
    offloaded = optim.offload(torch.optim.Adam(model.parameters()), tmp_path)
    sum(model).sum().backward()
    adamw.step()
    offloaded.step()
    return {
        "whole": [
            (lambda path, **k: ferry.write(path, bytes(SIZE), **k), 1),
            (lambda path, **k: ferry.read(path, bytearray(SIZE), **k), 1),
        ],
        "numpy": [
            (lambda path, **k: tensorferry.numpy.save_file(arrays, path, **k), 1),
            (tensorferry.numpy.load_file, 1),
        ],
        "file": [(lambda path, **k: ours.save_file(state, path, **k), 1), (ours.load_file, 1)],
        "model": [
            (lambda path, **k: ours.save_model(model, path, **k), 1),
            (lambda path, **k: ours.load_model(model, path, **k), 2),
        ],
        "zip": [(lambda path, **k: ours.save(state, path, **k), 1), (ours.load, 1)],
        "async": [(lambda path, **k: ours.async_save(state, path, **k).result(), 1)],
        "async.safetensors": [(lambda path, **k: ours.async_save(state, path, **k).result(), 1)],
        "dcp": [
            (lambda path, **k: dcp.save(state, storage_writer=our_dcp.Writer(path, **k)), 1),
            (lambda path, **k: dcp.load(state, storage_reader=our_dcp.Reader(path, **k)), 1),
        ],
        "adamw": [(adamw.save_state, 2), (adamw.load_state, 4)],
        "offload": [(offloaded.save_state, 2), (offloaded.load_state, 4)],
    }


def heard_from(call, path):
    heard = []
    call(path, progress=lambda done, total: heard.append((done, total)))
    return heard


def test_every_save_and_load_counts_up_to_its_total(calls, tmp_path):
    for name, steps in calls.items():
        for call, passes in steps:
            *earlier, (done, total) = heard_from(call, tmp_path / name)
            assert done == total == pytest.approx(passes * SIZE, rel=0.01), name
            assert earlier and all(each == total > count for count, each in earlier), name
            assert earlier == sorted(earlier), name


def test_shards_share_one_total(tmp_path):
    for name in "ab":
        ours.save_file({name: torch.ones(MIB)}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    [total] = {total for _, total in heard_from(ours.load_file, tmp_path)}
    assert total == sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))


def test_a_tqdm_gets_its_total_and_fills(path):
    with require("tqdm").tqdm(file=io.StringIO()) as bar:
        ferry.write(path, bytes(SIZE), progress=bar)
        assert bar.n == bar.total == SIZE


def test_an_exception_from_it_stops_a_save_and_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError):
        ours.save(torch.ones(MIB), path, progress=lambda done, total: 1 / 0)
    with pytest.raises(TypeError, match="progress must be"):
        ours.save(torch.ones(MIB), path, progress=True)
    assert path.read_bytes() == b"old"


def test_work_inside_the_callback_is_not_counted(path, tmp_path):
    ours.save_file({"a": torch.ones(1)}, tmp_path / "other")

    def note(done, total):
        assert total == SIZE
        ferry.write(tmp_path / "log", str(done).encode())
        ferry.verify(tmp_path / "other")

    ferry.write(path, bytes(SIZE), progress=note)
    assert (tmp_path / "log").read_text() == str(SIZE)


def test_a_dcp_writer_with_a_callback_can_be_pickled(path):
    writer = pickle.loads(pickle.dumps(our_dcp.Writer(path, progress=lambda done, total: 1 / 0)))
    dcp.save({"a": torch.ones(1)}, storage_writer=writer)
    assert ferry.verify(path).items == 1


def test_load_model_counts_a_file_without_checksums_once(path):
    model = torch.nn.Linear(1024, 1024)
    require("safetensors.torch").save_model(model, str(path))
    heard = heard_from(lambda path, **k: ours.load_model(model, path, **k), path)
    assert {total for _, total in heard} == {path.stat().st_size}
