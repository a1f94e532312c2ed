"""Damaged and foreign files."""

import contextlib
import gzip
import os
import random
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors_support import flip_bit, forge, random_tensor
from support import MIB, count_descriptors

import tensorferry as ferry
import tensorferry.numpy
from tensorferry.torch import load_file, safe_open, save_file

READERS = [load_file, tensorferry.numpy.load_file, safe_open, ferry.verify]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 548105171\n" % (
    b"0" * 64
)


def one(dtype="U8", shape=(4,), offsets=(0, 4), **others):
    return forge(
        {"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}, **others}, b"1234"
    )


BAD_FILES = {
    "Git LFS pointer": LFS_POINTER,
    "HTML": b"\n<!DOCTYPE html>\n<html><title>429 Too Many Requests</title></html>",
    "JSON text": b'{"error": "Invalid username or password."}',
    "it is empty": b"",
    "compressed": gzip.compress(one()),
    "starts with b'Entry not found'": b"Entry not found",
    "not a safetensors file, or a damaged one": bytes(5000),
    "truncated: 5 bytes": one()[:5],
    "truncated: it has 20 bytes": one()[:20],
    f"truncated: it has {len(one()) - 1} bytes, and its header describes {len(one())}": one()[:-1],
    "trailing bytes": one() + b"\n",
    "header length, 18,446,744,073,709,551,615, is past the limit": b"\xff" * 8 + one()[8:],
    "a header length of 99,999,999": (99_999_999).to_bytes(8, "little") + one()[8:],
    "its header describes 1,099,511,627": one(shape=[2**40], offsets=[0, 2**40]),
    "not valid JSON: Expecting": forge(b'{"x":'),
    "not valid JSON: 'utf-8'": forge(b'{"\xff":1}'),
    "not valid JSON: Extra": forge(b"{}\0\0"),
    "not valid JSON: maximum recursion": forge(b'{"x":' + b"[" * 100_000),
    "not valid JSON: Exceeds": forge(b'{"x":' + b"9" * 100_000 + b"}"),
    "'x' needs a dtype": forge({"x": [1]}),
    "two data_offsets": one(offsets=[0, 2, 4]),
    "unknown dtype 'C128'": one(dtype="C128"),
    "unknown dtype []": one(dtype=[]),
    "invalid data_offsets [4, 0]": one(offsets=[4, 0]),
    "invalid data_offsets [0, 4.0]": one(offsets=[0, 4.0]),
    "invalid shape [-2, -2]": one(shape=[-2, -2]),
    "invalid shape [True, 4]": one(shape=[True, 4]),
    "up to 64 sizes": one(shape=[1] * 64 + [4]),
    "limit of 2^62": one(shape=[0, 2**40, 2**40]),
    "wrong for F32": one(dtype="F32"),
    "wrong for F4": one(dtype="F4", shape=[7]),
    "unused bytes": one(shape=[3], offsets=[1, 4]),
    "overlaps": one(y={"dtype": "U8", "shape": [2], "data_offsets": [2, 4]}),
    "strings to strings": one(__metadata__={"step": 1}),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_named_and_explained_with_no_large_allocation(tmp_path, words):
    path = tmp_path / "model.safetensors"
    path.write_bytes(one())
    assert all(read(path) for read in READERS)
    path.write_bytes(BAD_FILES[words])
    descriptors = count_descriptors()
    tracemalloc.start()
    try:
        for read in READERS:
            with pytest.raises(ferry.FormatError) as caught:
                read(path)
            assert str(caught.value).startswith(f"{path}: ") and words in str(caught.value)
            assert count_descriptors() == descriptors
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_a_header_past_the_limit_is_refused_even_if_the_file_holds_it(path):
    with path.open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little") + b"{}")
        file.truncate(200 * MIB)
    with pytest.raises(ferry.FormatError, match="past the limit of 100,000,000"):
        load_file(path)


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_file_from_torch_save_is_sent_to_the_right_call(path, as_zip):
    torch.save({"w": torch.ones(3)}, path, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(ferry.FormatError, match=r"torch\.save.*with tensorferry\.torch\.load$"):
        load_file(path)


@pytest.mark.parametrize("length", [0x280, 0x4B50, 0x7B, 0x088B1F])
def test_a_header_length_that_looks_like_another_format_is_fine(path, length):
    path.write_bytes(forge(b"{}".ljust(length)))
    assert load_file(path) == {} and ferry.verify(path).format == "safetensors"


@pytest.mark.parametrize("read", [load_file, tensorferry.numpy.load_file, ferry.verify])
def test_a_flipped_bit_names_its_tensor(path, read):
    sizes = {"first": 3, "large": 9 * MIB + 1, "last": 70_001}
    save_file({name: random_tensor(torch.uint8, size) for name, size in sizes.items()}, path)
    start = 4096
    for name, size in sizes.items():
        for offset in (start, start + size // 2, start + size - 1):
            flip_bit(path, offset, offset % 8)
            with pytest.raises(ferry.ChecksumError, match=f"data.bin: tensor '{name}' is damaged:"):
                read(path)
            flip_bit(path, offset, offset % 8)
        start += size
    read(path)


@pytest.mark.parametrize("version", [1, 2])
def test_any_changed_byte_of_the_header_is_reported(path, version):
    sound = (Path(__file__).parents[1] / "data" / f"version_{version}.safetensors").read_bytes()
    path.write_bytes(sound)
    with path.open("r+b", buffering=0) as file:
        for offset in [*range(400), 2000, *range(3870, 4096)]:
            # White space for white space leaves the JSON as it was.
            for byte in {sound[offset] ^ 1 << offset % 8, b" \t\n\r"[offset % 4]} - {sound[offset]}:
                os.pwrite(file.fileno(), bytes([byte]), offset)
                with contextlib.suppress(ferry.FormatError):
                    ferry.verify(path)
                    assert version == 1 and offset < 66, "only its key's own start can go unnoticed"
            os.pwrite(file.fileno(), sound[offset : offset + 1], offset)
    assert ferry.verify(path).checksummed == 4


def test_garbled_headers_raise_nothing_but_format_errors(path):
    chance = random.Random(0)
    sound = one(
        __metadata__={"k": "v"}, y={"dtype": "F16", "shape": [0, 2], "data_offsets": [4, 4]}
    )
    refused = 0
    for _ in range(500):
        garbled = bytearray(sound)
        garbled[chance.randrange(len(sound))] = chance.choice(b'0189-.e"[]{},: \0\xff')
        path.write_bytes(garbled)
        try:
            load_file(path)
        except ferry.FormatError:
            refused += 1
    assert 300 < refused < 500
