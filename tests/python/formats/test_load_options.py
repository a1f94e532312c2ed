"""keys=, dtype=, check= and mmap=."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from safetensors_support import assert_same, random_tensor, save_shards
from support import MIB, count_descriptors, in_new_process, memory_status
from zip_support import drop_cache, flip_bit_in, growth_of, peak_growth, randn

import tensorferry as ferry
import tensorferry.numpy
import tensorferry.torch as ft
from tensorferry._formats.safetensors import reader
from tensorferry.dcp import Reader, Writer

each_way = pytest.mark.parametrize(
    "way", [{}, {"mmap": True}, {"dtype": torch.float64}], ids=["plain", "mmap", "cast"]
)


def mixed():
    return {
        "large": randn(300, 301),
        "odd": random_tensor(torch.uint8, 3),
        "half": randn(70_001, seed=1).half(),
        "steps": torch.arange(5),
        "mask": random_tensor(torch.bool, 7),
        "brain": randn(9, 3, seed=2).bfloat16(),
        "double": randn(11, seed=3).double(),
        "fp8": randn(13, seed=4).to(torch.float8_e4m3fn),
        "complex": torch.complex(randn(4), randn(4)),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 3),
    }


def cast(tensors, dtype):
    return {k: v.to(dtype) if dtype and v.is_floating_point() else v for k, v in tensors.items()}


def save_unaligned(tensors, path):
    """As a writer that pads nothing leaves them."""
    data = safetensors.torch.save(tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


each_writer = pytest.mark.parametrize(
    "save",
    [ft.save_file, safetensors.torch.save_file, save_unaligned],
    ids=["ours", "stock", "odd"],
)


def is_mapped_from(path, tensor):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(begin, 16) <= tensor.data_ptr() < int(end, 16) for begin, end in ranges)


@each_way
def test_keys_choose_the_tensors_and_their_order(tmp_path, way):
    tensors = mixed()
    save_shards(tensors, tmp_path, 3)
    names = ["scalar", "large", "steps", "empty"]
    loaded = ft.load_file(tmp_path, keys=iter([*names, "large"]), **way)
    assert list(loaded) == names
    assert_same(loaded, cast({name: tensors[name] for name in names}, way.get("dtype")))
    assert list(ft.load_file(tmp_path, keys="half", **way)) == ["half"]
    assert ft.load_file(tmp_path, keys=[], **way) == {}

    before = count_descriptors()
    with pytest.raises(KeyError, match="has no tensor 'absent'"):
        ft.load_file(tmp_path, keys=["half", "absent"], **way)
    assert count_descriptors() == before


def test_keys_read_and_count_only_those_tensors(path):
    ft.save_file({"a": randn(MIB), "b": randn(1000, seed=1), "c": randn(MIB, seed=2)}, path)
    calls = []

    def load():
        ft.load_file(path, keys=["b"], progress=lambda *call: calls.append(call))

    assert growth_of("read_bytes", load) < 20_000
    assert calls[-1] == (4000, 4000)


@each_writer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_dtype_casts_floats_as_torch_does_and_leaves_the_rest(path, monkeypatch, save, dtype):
    monkeypatch.setattr(reader, "_PIECE_BUFFER", 5 * 4096)
    save(mixed(), path)
    for mmap in (False, True):
        assert_same(ft.load_file(path, dtype=dtype, mmap=mmap), cast(mixed(), dtype))
    on_meta = ft.load_file(path, "meta", dtype=dtype)
    assert (on_meta["half"].dtype, on_meta["half"].is_meta) == (dtype, True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64, "float16", np.float16])
def test_dtype_must_be_a_float_of_torch(path, dtype):
    ft.save_file(mixed(), path)
    with pytest.raises(TypeError, match="floating-point"):
        ft.load_file(path, dtype=dtype)


@in_new_process
def test_a_cast_never_holds_the_stored_tensor(path):
    ft.save_file({"w": torch.ones(24 * MIB, dtype=torch.float64)}, path)
    ft.load_file(path, keys=[])
    loaded = {}
    growth = peak_growth(lambda: loaded.update(ft.load_file(path, dtype=torch.bfloat16)))
    assert growth < (48 + 64) * MIB
    assert loaded["w"].eq(1).all()


@pytest.mark.parametrize("mmap", [False, True])
def test_numpy_takes_the_same_options(path, monkeypatch, mmap):
    monkeypatch.setattr(reader, "_PIECE_BUFFER", 5 * 4096)
    arrays = {k: v.numpy() for k, v in mixed().items() if k not in ("brain", "fp8")}
    tensorferry.numpy.save_file(arrays, path)
    names = list(arrays)[::-1]
    loaded = tensorferry.numpy.load_file(path, keys=names, dtype="float16", mmap=mmap)
    assert list(loaded) == names
    for name, array in arrays.items():
        expected = array.astype("float16") if array.dtype.kind == "f" else array
        np.testing.assert_array_equal(loaded[name], expected, strict=True)
        assert loaded[name].flags.writeable
    with pytest.raises(TypeError, match="floating-point"):
        tensorferry.numpy.load_file(path, dtype=int)


@each_writer
def test_mapped_tensors_are_private_views_that_outlive_the_file(path, save):
    save(mixed(), path)
    saved, before = path.read_bytes(), count_descriptors()
    loaded = ft.load_file(path, mmap=True)
    assert count_descriptors() == before
    assert is_mapped_from(path, loaded["odd"])
    assert is_mapped_from(path, loaded["large"]) == (save is not save_unaligned)
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in loaded.values())

    loaded["large"].add_(1)
    assert path.read_bytes() == saved
    ft.save_file({"w": loaded["half"]}, path)
    assert_same(loaded, mixed() | {"large": mixed()["large"] + 1})
    loaded.clear()
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


def test_a_mapping_takes_no_memory_of_its_own_and_reads_only_what_is_touched(path):
    ft.save_file({"w": torch.ones(16 * MIB)}, path)
    drop_cache(path)
    before, loaded = memory_status("RssAnon"), {}

    def load():
        loaded.update(ft.load_file(path, mmap=True, check=False))

    assert growth_of("read_bytes", load) < MIB
    assert loaded["w"].min() == 1
    assert memory_status("RssAnon") - before < 16 * MIB


def edit_in_place(path):
    ft.save_file({"w": torch.zeros(1000)}, path)
    np.memmap(path, np.float32)[-1] = 5


@each_way
def test_an_edited_file_loads_without_the_check_as_its_error_says(path, way):
    edit_in_place(path)
    with pytest.raises(ferry.ChecksumError, match=r"'w'.*check=False"):
        ft.load_file(path, **way)
    assert ft.load_file(path, check=False, **way)["w"][-1] == 5


def load_model(path, **options):
    model = torch.nn.ParameterDict({"w": torch.ones(1000)})
    ft.load_model(model, path, **options)
    return model


def open_and_get(path, **options):
    with ft.safe_open(path, "pt", **options) as file:
        return {"w": file.get_tensor("w")}


@pytest.mark.parametrize("load", [ft.load, tensorferry.numpy.load_file, load_model, open_and_get])
def test_every_safetensors_load_takes_check(path, load):
    edit_in_place(path)
    with pytest.raises(ferry.ChecksumError, match="check=False") as caught:
        load(path)
    assert str(caught.value).count("check=False") == 1
    assert load(path, check=False)["w"][-1] == 5
    with pytest.raises(ferry.ChecksumError) as caught:
        ferry.verify(path)
    assert "check=False" not in str(caught.value)


def test_an_edited_header_loads_without_the_check(path):
    ft.save_file({"old": torch.ones(3)}, path)
    path.write_bytes(path.read_bytes().replace(b'"old"', b'"new"'))
    with pytest.raises(ferry.ChecksumError, match=r"header.*check=False") as caught:
        ft.load_file(path)
    assert str(caught.value).count("check=False") == 1
    assert list(ft.load_file(path, check=False)) == ["new"]


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.filterwarnings("ignore:.*torch.distributed is (disabled|unavail)")
def test_a_zip_and_a_dcp_folder_take_check(tmp_path, size):
    state, zipped, folder = {"w": randn(size)}, tmp_path / "m.pt", tmp_path / "dcp"
    ft.save(state, zipped)
    dcp.save(state, storage_writer=Writer(folder))
    (data,) = (name for name in os.listdir(folder) if name.endswith(".distcp"))
    for path in (zipped, folder / data):
        flip_bit_in(path, state["w"])
    edited, into = torch.load(zipped), {"w": torch.zeros(size)}

    with pytest.raises(ferry.ChecksumError, match="check=False"):
        ft.load(zipped)
    assert_same(ft.load(zipped, check=False), edited)
    with pytest.raises(dcp.CheckpointException, match="check=False"):
        dcp.load(into, storage_reader=Reader(folder))
    dcp.load(into, storage_reader=Reader(folder, check=False))
    assert_same(into, edited)
