"""Each call under the switch, beside the same call without it."""

import inspect
import io
import logging
import os
import pickle
import sys
import types
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from older_torch import SerializationFormat, StreamTransformExtension, needs
from support import require

import tensorferry as ferry
import tensorferry.torch as ft

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"b": torch.arange(5000.0).view(50, 100), "a": torch.arange(7), "c": torch.ones(9)}
MARK = STATE["b"][20].numpy().tobytes()


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORFERRY_DEEPSPEED", "0")  # That could not be undone.
    caplog.set_level(logging.DEBUG, "tensorferry")


@contextmanager
def switched_on():
    ferry.install()
    try:
        yield
    finally:
        ferry.uninstall()


def served(caplog):
    return [each.split()[1].rstrip(":") for each in caplog.messages if each.startswith("served")]


def assert_same(loaded):
    torch.testing.assert_close({k: torch.as_tensor(v) for k, v in loaded.items()}, STATE)


def damage(path):
    data = Path(path).read_bytes()
    assert MARK in data
    Path(path).write_bytes(data.replace(MARK, MARK[::-1]))


def is_mapped(tensor, path):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(os.path.realpath(path))


def test_names_that_were_bound_early_follow_and_are_given_back(monkeypatch, caplog):
    early = types.ModuleType("early")
    early.store, early.opener = originals = torch.save, safetensors.safe_open
    monkeypatch.setitem(sys.modules, "early", early)
    finders, signature = list(sys.meta_path), inspect.signature(torch.save)
    with switched_on():
        ferry.install()
        assert (early.store, early.opener) == (torch.save, safetensors.safe_open) != originals
        kept = early.store
        assert inspect.signature(kept) == signature
        assert pickle.loads(pickle.dumps(kept)) is kept
        kept(STATE, f="a.pt")
    ferry.uninstall()
    assert (early.store, early.opener) == (torch.save, safetensors.safe_open) == originals
    assert sys.meta_path == finders and "TENSORFERRY" not in os.environ
    kept(STATE, "b.pt")
    assert caplog.messages == ["served torch.save: a.pt"]
    assert_same(torch.load("a.pt"))


def test_a_failed_save_keeps_the_old_file(switch):
    torch.save(STATE, "a.pt")
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save([STATE, lambda: 0], "a.pt")
    assert_same(torch.load("a.pt"))


def test_what_we_do_not_speed_up_goes_to_the_original(switch, caplog):
    torch.save(STATE, stream := io.BytesIO())
    assert_same(torch.load(io.BytesIO(stream.getvalue())))
    torch.save.__wrapped__(STATE, "old.pt", _use_new_zipfile_serialization=False)
    assert_same(torch.load("old.pt", weights_only=False))
    assert_same(torch.load("old.pt", weights_only=False, encoding="latin1"))
    assert_same(safetensors.torch.load(safetensors.torch.save(STATE)))
    assert served(caplog) == []
    assert "left torch.save to the original: a BytesIO is not a path" in caplog.messages


def sliced(path, index=..., name="b", **options):
    with safetensors.safe_open(path, "pt", **options) as file:
        return file.get_slice(name)[index]


def one(path, framework="pt", name="b"):
    return safetensors.safe_open(path, framework).get_tensor(name)


LOADS = {
    "load": ("a.pt", False, lambda path: torch.load(path)["b"]),
    "load with an encoding": ("a.pt", False, lambda path: torch.load(path, encoding="utf-8")["b"]),
    "mapped load": ("a.pt", True, lambda path: torch.load(path, mmap=True)["b"]),
    "load by name": ("a.safetensors", True, lambda path: torch.load(path)["b"]),
    "load_file": ("a.st", True, lambda path: safetensors.torch.load_file(path)["b"]),
    "pread": ("a.st", False, lambda path: safetensors.torch.load_file(path, backend="pread")["b"]),
    "numpy": ("a.st", False, lambda path: torch.tensor(safetensors.numpy.load_file(path)["b"])),
    "get_tensor": ("a.st", True, one),
    "get_tensor for numpy": ("a.st", False, lambda path: torch.tensor(one(path, "np"))),
    "get_slice": ("a.st", True, sliced),
    "get_slice of all rows": ("a.st", True, lambda path: sliced(path, slice(0, 50))),
}


@pytest.mark.parametrize("name", LOADS)
@pytest.mark.filterwarnings("ignore:pickle_load_args")
def test_loads_map_as_the_original_does_and_are_checked(name):
    path, maps, load = LOADS[name]
    (ft.save if path.endswith(".pt") else ft.save_file)(STATE, path)
    assert is_mapped(load(path), path) == maps
    with switched_on():
        tensor = load(path)
        assert torch.equal(tensor, STATE["b"]) and is_mapped(tensor, path) == maps
        tensor.zero_()
        assert torch.equal(load(path), STATE["b"])
        damage(path)
        with pytest.raises(ferry.ChecksumError, match=r"switch off$") as caught:
            load(path)
    assert "check=False" not in str(caught.value)
    stock = RuntimeError if path.endswith(".pt") else safetensors.SafetensorError
    assert isinstance(caught.value, stock)
    assert not torch.equal(load(path), STATE["b"])


def test_damage_is_raised_only_for_its_own_tensor(switch):
    safetensors.torch.save_file({"0": torch.ones(50_000), "1": torch.ones(1)} | STATE, "a.st")
    damage("a.st")
    with safetensors.safe_open("a.st", "pt") as file:
        assert [file.get_tensor(name).sum() for name in "01c"] == [50_000, 1, 9]
        with pytest.raises(ferry.ChecksumError, match="'b'"):
            file.get_tensor("b")


def test_a_file_cut_while_it_is_open_is_an_error_and_no_crash(switch):
    safetensors.torch.save_file({"a": torch.ones(9), "b": torch.ones(3 << 20)}, "a.st")
    with safetensors.safe_open("a.st", "pt") as file:
        file.get_tensor("a")
        os.truncate("a.st", 6 << 20)
        with pytest.raises(safetensors.SafetensorError, match=r"a\.st"):
            file.get_tensor("b")


@pytest.mark.parametrize("save", [ft.save_file, safetensors.torch.save_file], ids=["ours", "stock"])
def test_every_dtype_and_shape_loads_as_without_the_switch(save):
    def contents():
        found = safetensors.torch.load_file("a.st").items()
        return [(k, v.dtype, v.shape, bytes(v.untyped_storage())) for k, v in found]

    raw = torch.arange(48, dtype=torch.uint8)
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.uint16]
    state = {str(kind): raw.clone().view(kind).view(2, -1) for kind in kinds}
    save(state | {"scalar": torch.tensor(True), "empty": torch.ones(0, 3)}, "a.st")
    expected = contents()
    with switched_on():
        assert contents() == expected


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
@pytest.mark.parametrize("framework", ["pt", "np"])
def test_a_handle_answers_as_the_original(metadata, framework, caplog):
    def answers():
        safetensors.torch.save_file(STATE, "a.st", metadata)
        with safetensors.safe_open(filename=Path("a.st"), framework=framework) as file:
            assert isinstance(file, safetensors.safe_open | None)
            assert_same(everything := file.get_tensors())
            part = file.get_slice("b")
            found = [file.keys(), file.offset_keys(), file.metadata(), list(everything)]
        with pytest.raises(safetensors.SafetensorError):
            file.get_tensor("b")
        return [*found, part.get_shape(), part.get_dtype(), part[3:5, 1].tolist(), type(part[:])]

    expected = answers()
    with switched_on():
        assert answers() == expected
    assert served(caplog) == ["safetensors.torch.save_file", "safetensors.safe_open"]


MISTAKES = [
    "torch.save(STATE, 'no/a.pt')",
    "torch.save(STATE, '.')",
    "torch.save(STATE, 'no/a.pt', _use_new_zipfile_serialization=False)",
    "torch.save(STATE, b'a.pt')",
    "torch.save(STATE, None)",
    "torch.save(STATE, 'a.pt', durable=False)",
    "torch.load('missing')",
    "torch.load('.')",
    "torch.load('empty')",
    "torch.load('text')",
    "torch.load('cut.pt')",
    "torch.load('cut.pt', mmap=True)",
    "torch.load('unsafe.pt')",
    "torch.load('a.pt', 'nowhere')",
    "torch.load('a.pt', check=False)",
    "safetensors.torch.save_file(STATE, 'no/a.st')",
    "safetensors.torch.save_file(STATE, '.')",
    "safetensors.torch.save_file([], 'a.st')",
    "safetensors.torch.save_file({'a': 1}, 'a.st')",
    "safetensors.torch.save_file({'a': torch.eye(2).to_sparse()}, 'a.st')",
    "safetensors.torch.save_file(STATE, 'a.st', {'a': 1})",
    "safetensors.numpy.save_file({'a': np.array(['x'])}, 'a.st')",
    "safetensors.numpy.save_file({'a': np.ones(1)}, 'no/a.st')",
    "safetensors.torch.load_file('missing')",
    "safetensors.torch.load_file('.')",
    "safetensors.torch.load_file('empty')",
    "safetensors.torch.load_file('cut.st')",
    "safetensors.torch.load_file('a.st', 'nowhere')",
    "safetensors.safe_open('a.st', 'other')",
    "safetensors.safe_open('a.st')",
    "one('a.st', name='missing')",
    "one('a.st', 'np', name='missing')",
    "sliced('a.st', name='missing')",
    "sliced('a.st', (0, 0, 0))",
]


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.filterwarnings("ignore:pickle_load_args")
def test_errors_have_the_types_of_the_original(mistake):
    Path("empty").touch()
    Path("text").write_text("<html>Not found</html>")
    ft.save(STATE, "a.pt", durable=False)
    ft.save(Path("."), "unsafe.pt", durable=False)
    ft.save_file(STATE, "a.st")
    for suffix in ("pt", "st"):
        Path(f"cut.{suffix}").write_bytes(Path(f"a.{suffix}").read_bytes()[:-5000])
    with pytest.raises(Exception) as stock:
        eval(mistake)
    with switched_on(), pytest.raises(stock.type):
        eval(mistake)
    assert_same(ft.load("a.pt"))
    assert_same(ft.load_file("a.st"))


def test_models_and_arrays(switch):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    model.tied, other.tied = model.weight, other.weight
    safetensors.torch.save_model(model, "a.st")
    safetensors.torch.load_model(other, "a.st")
    assert torch.equal(other.weight, model.weight) and ferry.verify("a.st").checksummed == 2
    safetensors.numpy.save_file({"a": np.ones(2)}, "a.st")
    assert ferry.verify("a.st").checksummed == 1


def load_dcp(**source):
    dcp.load(into := {k: torch.zeros_like(v) for k, v in STATE.items()}, **source)
    return into


@pytest.mark.parametrize(
    ("path", "checkpoint_id"), [(None, Path("step")), ("step", None), ("unused", "step")]
)
def test_the_default_storage_of_dcp_and_plain_ones(path, checkpoint_id, caplog):
    def load():
        reader = path and dcp.FileSystemReader(path)
        return load_dcp(storage_reader=reader, checkpoint_id=checkpoint_id)

    with switched_on():
        writer = path and dcp.FileSystemWriter(path)
        dcp.async_save(STATE, storage_writer=writer, checkpoint_id=checkpoint_id).result()
        assert_same(load())
    assert [each.partition(": ")[2] for each in caplog.messages if "served" in each] == ["step"] * 2
    assert_same(load())
    damage(*Path("step").glob("*.distcp"))
    with switched_on(), pytest.raises(dcp.CheckpointException, match="ChecksumError"):
        load()


def test_a_plain_writer_keeps_its_id_and_its_refusal_to_overwrite(switch, caplog):
    writer = dcp.FileSystemWriter("step", overwrite=False)
    assert dcp.save(STATE, storage_writer=writer).storage_meta.save_id == writer.save_id
    with pytest.raises(dcp.CheckpointException, match=r"RuntimeError.*overwrite"):
        dcp.save({"a": torch.ones(1)}, storage_writer=writer)
    assert len(served(caplog)) == 2
    assert_same(load_dcp(checkpoint_id="step"))


class OwnWriter(dcp.FileSystemWriter):
    pass


def with_a_method_replaced(path):
    writer = dcp.FileSystemWriter(path)
    writer.finish = partial(writer.finish)
    return writer


def with_an_extension(path):
    class Unchanged(StreamTransformExtension):
        registry_name = get_descriptor = staticmethod(lambda: "unchanged")
        from_descriptor = transform_from = None

        def transform_to(self, output):
            return output

    return dcp.FileSystemWriter(path, _extensions=[Unchanged()])


@pytest.mark.parametrize(
    "make",
    [
        OwnWriter,
        with_a_method_replaced,
        partial(dcp.FileSystemWriter, single_file_per_rank=False),
        pytest.param(with_an_extension, marks=needs(StreamTransformExtension, "extensions")),
        pytest.param(
            lambda path: dcp.FileSystemWriter(
                path, serialization_format=SerializationFormat.SAFETENSORS
            ),
            marks=needs(SerializationFormat, "other formats"),
        ),
    ],
)
def test_any_other_writer_is_left_to_torch(make, switch, caplog):
    dcp.save(STATE, storage_writer=make("step"))
    assert served(caplog) == [] and Path("step/__0_0.distcp").exists()


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_function_may_save_and_load(switch, caplog):
    @torch.compile(backend="eager")
    def step(x):
        torch.save(x + 1, "a.pt")
        return torch.load("a.pt") * 2

    assert step(torch.ones(1)) == 4
    assert served(caplog) == ["torch.save", "torch.load"]


def test_lightning_replaces_a_link_and_keeps_its_urls(switch):
    files = require("lightning.fabric.plugins").TorchCheckpointIO()
    files.save_checkpoint(STATE, "best.ckpt")
    os.symlink("best.ckpt", "last.ckpt")
    for path in ("last.ckpt", "memory://switch/a.ckpt"):
        files.save_checkpoint({"step": 2}, path)
        assert files.load_checkpoint(path) == {"step": 2}
    assert_same(files.load_checkpoint("best.ckpt"))
    damage("best.ckpt")
    with pytest.raises(ferry.ChecksumError):
        files.load_checkpoint("best.ckpt")


def test_our_calls_assigned_by_hand_do_not_recurse(monkeypatch):
    monkeypatch.setattr(torch, "save", ft.save)
    monkeypatch.setattr(torch, "load", ft.load)
    torch.save(STATE, stream := io.BytesIO())
    assert_same(torch.load(io.BytesIO(stream.getvalue())))
    for is_zip in (False, True):
        torch.save(STATE, "a.pt", _use_new_zipfile_serialization=is_zip)
        assert_same(torch.load("a.pt", mmap=is_zip, weights_only=False))
