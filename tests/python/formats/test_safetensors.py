"""Saving and loading safetensors, against the stock library."""

import json
import os
import random
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from older_torch import has
from safetensors_support import assert_same, engine_count, flip_bit, forge, random_tensor
from support import KIB, MIB, count_descriptors, fork

import tensorferry as ferry
import tensorferry.numpy
from tensorferry._formats.safetensors.dtypes import BITS
from tensorferry._formats.safetensors.writer import write_tensors
from tensorferry.torch import load_file, safe_open, save_file
from tensorferry.torch._safetensors.dtypes import DTYPES

VERSION_1, VERSION_2 = (
    Path(__file__).parents[1] / "data" / f"version_{number}.safetensors" for number in (1, 2)
)
CHECKSUM_KEY = "tensorferry.crc32"
NUMPY_DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"]


def stock_metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_every_dtype_passes_both_ways(path):
    recent = {"F4": "float4_e2m1fn_x2", "F8_E8M0": "float8_e8m0fnu"}
    lacking = {code for code, name in recent.items() if not has(hasattr(torch, name))}
    assert set(BITS) - set(DTYPES) == {"F6_E2M3", "F6_E3M2"} | lacking
    tensors = {
        f"{code} {shape}": random_tensor(dtype, *shape, seed=len(shape))
        for code, dtype in DTYPES.items()
        for shape in [(), (3, 0), (3, 5), (300, 1001)]
        if shape or code != "F4"
    }
    save_file(tensors, path)
    assert_same(safetensors.torch.load_file(path), tensors)
    assert_same(load_file(path), tensors)
    safetensors.torch.save_file(tensors, path)
    assert_same(load_file(path), tensors)


def test_every_numpy_dtype_passes_both_ways(path):
    values = np.random.default_rng(0).integers(100, size=(400, 501))
    arrays = {
        f"{dtype} {index}": np.array(values[index], dtype)
        for dtype in NUMPY_DTYPES
        for index in [(0, 0), slice(0), slice(3), slice(None)]
    }
    for save, load in [
        (tensorferry.numpy.save_file, safetensors.numpy.load_file),
        (tensorferry.numpy.save_file, tensorferry.numpy.load_file),
        (safetensors.numpy.save_file, tensorferry.numpy.load_file),
    ]:
        save(arrays, path)
        loaded = load(path)
        assert sorted(loaded) == sorted(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
            assert loaded[name].flags.writeable and loaded[name].flags.aligned


def test_arrays_of_any_strides_and_byte_order_keep_their_values(path, monkeypatch):
    monkeypatch.setattr(tensorferry.numpy, "_SWAPPED_AT_ONCE", 32)
    base = np.arange(30).reshape(3, 10)
    arrays = {"scalar": np.float32(3)}
    for dtype in ["<f4", ">f4", ">i2", ">c8"]:
        whole = base.astype(dtype)
        arrays |= {
            f"transposed {dtype}": whole.reshape(10, 3)[:5].T,
            f"stepped {dtype}": whole[:, ::2],
            f"reversed {dtype}": whole[::-1, ::-2],
            f"broadcast {dtype}": np.broadcast_to(whole[0, :5], (3, 5)),
            f"empty {dtype}": whole[:0],
            f"one {dtype}": whole[1, 2, ...],
        }
    tensorferry.numpy.save_file(arrays, path)
    for load in (safetensors.numpy.load_file, tensorferry.numpy.load_file):
        loaded = load(path)
        for name, array in arrays.items():
            assert loaded[name].shape == array.shape and (loaded[name] == array).all(), name


def test_views_and_shared_tensors_are_each_saved_by_value(path):
    base = torch.arange(30.0).view(3, 10)
    pairs = torch.complex(base, -base)
    tensors = {
        "transposed": base.view(10, 3)[:5].T,
        "stepped": base[:, ::2],
        "broadcast": base[0, :5].expand(3, 5),
        "first half": base.view(-1)[:15],
        "second half": base.view(-1)[15:],
        "whole": base,
        "tied": base,
        "conjugated": pairs.conj(),
        "negated": pairs.conj().imag,
        "parameter": torch.nn.Parameter(base + 1),
    }
    save_file(tensors, path)
    assert_same(safetensors.torch.load_file(path), tensors)
    assert_same(load_file(path), tensors)


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", '"\\\n\0é😀': '"},{\u2028'}])
@pytest.mark.parametrize("names", [[], ["", 'a"b\\', "\0\n", "é😀", CHECKSUM_KEY]])
def test_names_and_metadata_stay_text(path, names, metadata):
    tensors = {name: torch.tensor([index]) for index, name in enumerate(names)}
    save_file(tensors, path, metadata)
    assert_same(safetensors.torch.load_file(path), tensors)
    with safe_open(path, "pt") as file:
        assert (file.metadata(), file.keys()) == (metadata, sorted(names))
    assert (list(load_file(path)), stock_metadata(path)) == (names, metadata)


def sections(path):
    """The header as JSON, and the data."""
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    return json.loads(contents[8:start]), contents[start:]


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", "hash": "1f"}])
def test_only_white_space_tells_our_file_from_the_stock_one(path, tmp_path, metadata):
    shapes = {"z": (3,), "é": (1, 1), "Z": (2, 0), "a.10": (5,), "a.2": (7,), "a": (300, 301)}
    pairs = [
        (f"{name}{number}", random_tensor(dtype, *shape, seed=number))
        for number, dtype in enumerate(DTYPES.values())
        for name, shape in shapes.items()
    ]
    random.Random(0).shuffle(pairs)
    tensors, stock = dict(pairs), tmp_path / "stock"
    save_file(tensors, path, metadata)
    safetensors.torch.save_file(tensors, stock, metadata)
    assert sections(path) == sections(stock)
    assert list(sections(path)[0]) == list(sections(stock)[0])
    assert list(load_file(path)) == list(tensors)
    with safe_open(path) as ours, safetensors.safe_open(path, "pt") as theirs:
        filled = [[n for n in file.offset_keys() if tensors[n].numel()] for file in (ours, theirs)]
    assert filled[0] == filled[1]


def test_numpy_writes_the_stock_data_section(path, tmp_path):
    arrays = {f"{-n}": np.arange(n + 1).astype(dtype) for n, dtype in enumerate(NUMPY_DTYPES * 2)}
    tensorferry.numpy.save_file(arrays, path)
    safetensors.numpy.save_file(arrays, tmp_path / "stock")
    assert sections(path) == sections(tmp_path / "stock")
    assert list(tensorferry.numpy.load_file(path)) == list(arrays)


def spelt(*words):
    return bytes(b" \t\n\r"[word >> shift & 3] for word in words for shift in range(30, -2, -2))


def test_the_checksums_are_as_documented(path):
    save_file({"b": torch.ones(3, dtype=torch.int8), "a": torch.ones(5)}, path, {"k": "v"})
    contents = path.read_bytes()
    header, a, b = contents[8:4096], contents[4096:-3], contents[-3:]
    text = json.dumps(sections(path)[0], separators=(",", ":")).encode()
    guarded = text[:-1].ljust(4088 - 9 * 16 - 1) + spelt(zlib.crc32(a), 1, zlib.crc32(b), 0, 2, 2)
    assert header == guarded + spelt(zlib.crc32(guarded), 4088, 0x66657272) + b"}"


def test_checksums_of_a_later_version_are_passed_over(path):
    contents = VERSION_2.read_bytes()
    guarded = contents[8 : 4096 - 4 * 16 - 1] + spelt(3)
    header = guarded + spelt(zlib.crc32(guarded), 4088, 0x66657272) + b"}"
    path.write_bytes(forge(header, contents[4096:]))
    assert (ferry.verify(path).items, ferry.verify(path).checksummed) == (4, 0)


@pytest.mark.parametrize("kept", [VERSION_1, VERSION_2])
def test_a_kept_file_is_still_read_and_checked(path, kept):
    tensors = {
        "weight": torch.arange(6.0).view(2, 3),
        "bias": torch.tensor([0.5, -2.0], dtype=torch.bfloat16),
        "step": torch.tensor(7),
        "none": torch.empty(0, 4),
    }
    assert_same(load_file(kept), tensors)
    assert ferry.verify(kept).checksummed == 4
    save_file(tensors, path, {"format": "pt"})
    assert path.read_bytes() == VERSION_2.read_bytes()
    path.write_bytes(kept.read_bytes())
    flip_bit(path, -1)
    with pytest.raises(ferry.ChecksumError, match="'bias' is damaged"):
        load_file(path)


@pytest.mark.parametrize("save", [safetensors.torch.save_file, save_file])
def test_metadata_copied_from_version_1_does_not_condemn_new_weights(path, save):
    copied = {CHECKSUM_KEY: stock_metadata(VERSION_1)[CHECKSUM_KEY]}
    # One of these notes makes the stock library's header exactly as long as ours was.
    lengths = set()
    for note in ["", *("x" * length for length in range(3900, 3980, 8))]:
        save({"w": torch.ones(5)}, path, copied | {"note": note})
        lengths.add(int.from_bytes(path.read_bytes()[:8], "little"))
        with safe_open(path, "pt") as file:
            assert file.metadata() == {"note": note}
            assert file.get_tensor("w").tolist() == [1] * 5
        assert ferry.verify(path).checksummed == (save is save_file)
    assert 4088 in lengths


@pytest.mark.parametrize("keeps_length", [True, False])
def test_a_header_that_another_tool_has_rewritten_loads_unchecked(path, keeps_length):
    save_file({"w": torch.ones(5)}, path)
    header, data = sections(path)
    if keeps_length:
        text = json.dumps({"__metadata__": {"k": "v"}} | header).encode().ljust(4088)
    else:
        text = b'{"__metadata__":{"k":"v"},' + path.read_bytes()[9:4096]
    path.write_bytes(forge(text, data))
    assert (load_file(path)["w"].tolist(), ferry.verify(path).checksummed) == ([1] * 5, 0)


def test_what_the_stock_reader_tolerates_loads(path):
    large = torch.arange(100_000.0)
    header = (
        b' \n{"large":{"data_offsets":[1,400001],"dtype":"F32","shape":[100000],"new":1},'
        b'"__metadata__":null,"byte":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
    )
    for padding in range(4):
        path.write_bytes(forge(header + b" " * padding, b"\7" + large.numpy().tobytes()))
        loaded = load_file(path)
        assert_same(loaded, {"byte": torch.tensor(7, dtype=torch.uint8), "large": large})
        assert loaded["large"].data_ptr() % 4 == 0


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "words"),
    [
        ([torch.ones(1)], None, TypeError, "dict of tensors"),
        ({"x": [1.0]}, None, TypeError, "'x' must be a tensor"),
        ({1: torch.ones(1)}, None, TypeError, "name must be a str"),
        ({"__metadata__": torch.ones(1)}, None, ValueError, "reserves"),
        ({"\ud800": torch.ones(1)}, None, ValueError, "valid Unicode"),
        ({"x": torch.ones(1, dtype=torch.complex128)}, None, TypeError, "'x' is torch.complex128"),
        ({"x": torch.ones(1, device="meta")}, None, TypeError, "'x' is on the meta device"),
        ({"x": torch.ones(1).to_sparse()}, None, TypeError, "'x' is torch.sparse_coo"),
        ({"x": torch.ones([1] * 65)}, None, ValueError, "64 dimensions"),
        ({}, {"step": 5}, TypeError, "'step' to 5"),
        ({}, "text", TypeError, "metadata must be a dict"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, tensors, metadata, error, words):
    path.write_bytes(b"old")
    with pytest.raises(error, match=words):
        save_file(tensors, path, metadata)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_header_that_no_reader_would_take_is_not_written(path):
    with pytest.raises(ValueError, match="allows 100,000,000"):
        save_file({}, path, {"long": "x" * 100_000_000})


@pytest.mark.parametrize(
    "value", [[1], np.array([None]), np.array(["a"]), np.ones(1, "c16"), np.ma.masked_all(2)]
)
def test_what_numpy_cannot_save_is_named(path, value):
    with pytest.raises(TypeError, match="'x'"):
        tensorferry.numpy.save_file({"x": value}, path)


@pytest.mark.parametrize("load", [load_file, tensorferry.numpy.load_file])
@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [6, 1])])
def test_a_dtype_that_the_framework_lacks_is_named(path, load, dtype, shape):
    header = {"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}
    path.write_bytes(forge(header, b"abc"))
    assert ferry.verify(path).items == 1
    with pytest.raises(TypeError, match=f"'x' is {dtype}"):
        load(path)


def test_permissions_come_from_the_umask_or_the_old_file(path):
    before = os.umask(0o022)
    try:
        save_file({}, path)
        assert path.stat().st_mode & 0o777 == 0o644
        path.chmod(0o640)
        save_file({}, path)
        assert path.stat().st_mode & 0o777 == 0o640
    finally:
        os.umask(before)


def test_tensors_that_map_a_file_can_be_saved_over_it(path):
    tensors = {"w": random_tensor(torch.float32, MIB)}
    safetensors.torch.save_file(tensors, path)
    save_file(safetensors.torch.load_file(path), path)
    assert_same(load_file(path), tensors)


def test_loaded_tensors_are_owned_and_arrive_without_a_copy(path):
    tensors = {str(n): random_tensor(torch.float32, MIB + n, seed=n) for n in range(3)}
    tensors["small"] = torch.ones(3)
    save_file(tensors, path)
    descriptors, zero_copy = count_descriptors(), engine_count("zero_copy_bytes")
    loaded = load_file(path)
    assert engine_count("zero_copy_bytes") - zero_copy > 12 * MIB - 32 * KIB
    assert count_descriptors() == descriptors
    path.unlink()
    fork(lambda: np.testing.assert_array_equal(loaded["1"].numpy(), tensors["1"].numpy()))()
    for name, tensor in loaded.items():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and not tensor._is_view()
        assert_same({name: tensor}, {name: tensors[name]})
        tensor.zero_()


def test_small_tensors_share_device_requests(path):
    rows = random_tensor(torch.uint8, 2000, 64 * MIB // 2000)
    tensors = {str(index): row for index, row in enumerate(rows)}
    before = engine_count("device_requests")
    save_file(tensors, path)
    saved, cached = engine_count("device_requests"), engine_count("cached_bytes")
    assert_same(load_file(path), tensors)
    assert engine_count("cached_bytes") - cached < MIB  # The header.
    assert saved - before <= 100 and engine_count("device_requests") - saved <= 100


def test_a_device_that_the_engine_cannot_reach_is_served_through_torch(path, monkeypatch):
    monkeypatch.setattr("tensorferry.torch._safetensors.loading._MOST_BOUNCED_BYTES", 50)
    save_file({str(n): torch.ones(n, 2) for n in range(9)}, path)
    loaded = load_file(path, device="meta")
    assert [(t.is_meta, t.shape) for t in loaded.values()] == [(True, (n, 2)) for n in range(9)]


def test_a_tensor_may_be_written_in_pieces_but_not_in_part(path):
    specs = [("a", "U8", [5]), ("b", "U8", [2])]
    write_tensors(path, specs, lambda _: [[b"12", b"3"], [b"45", b"xy"]])
    with pytest.raises(ValueError, match="'a' got 0 of 5"):
        write_tensors(path, specs, lambda _: [])
    with pytest.raises(ValueError, match="'a' has only 5 bytes"):
        write_tensors(path, specs, lambda _: [[b"1234", b"5x", b"y"]])
    with pytest.raises(ValueError, match="bytes for no tensor"):
        write_tensors(path, specs, lambda _: [[b"12345", b"xy", b"z"]])
    assert {k: bytes(v) for k, v in load_file(path).items()} == {"a": b"12345", "b": b"xy"}
