"""Damaged and hostile torch zips."""

import contextlib
import struct
import zipfile

import pytest
import torch
from support import GIB, MIB
from zip_support import assert_equal, flip_bit_in, peak_growth, randn, sample_state

import tensorferry as ferry
from tensorferry._formats.zip import layout as zip_layout
from tensorferry._formats.zip import outline as zip_outline
from tensorferry.torch import load, save


def assert_refused(path, words):
    for check in (load, ferry.verify):

        def attempt(check=check):
            with pytest.raises(ferry.FormatError, match=words) as caught:
                check(path)
            assert str(path) in str(caught.value)

        assert peak_growth(attempt) < 32 * MIB


@pytest.mark.parametrize("saver", [save, torch.save])
@pytest.mark.parametrize("size", [10, 300_000])
def test_a_flipped_bit_names_the_tensor(path, saver, size):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(size, 1))
    saver({"model": model.state_dict(), "step": 1}, path)
    flip_bit_in(path, model[1].weight.detach())
    for check in (load, ferry.verify):
        with pytest.raises(ferry.ChecksumError, match=r"tensor 'model\.1\.weight'"):
            check(path)


def test_a_flipped_bit_in_a_deflated_record(path, tmp_path):
    save(randn(1000), tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)
    assert_refused(path, "'data/0' does not match")


@pytest.mark.parametrize("saver", [save, torch.save])
def test_no_flipped_bit_anywhere_changes_what_loads(path, saver):
    saver(sample_state(), path)
    sound, refusals = path.read_bytes(), 0
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(sound):
            file.seek(offset)
            file.write(bytes([byte ^ 1 << offset % 8]))
            try:
                assert_equal(load(path), sample_state())
            except ferry.FormatError:
                refusals += 1
            file.seek(offset)
            file.write(bytes([byte]))
    assert refusals > len(sound) // 3


def test_files_that_are_something_else(path):
    save(sample_state(), path)
    sound = path.read_bytes()
    for data, words in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        (b"<!DOCTYPE html><html>404</html>", "HTML"),
        (b"", "empty"),
        *((sound[:size], "cut short") for size in (4, 21, 600, len(sound) - 1)),
    ]:
        path.write_bytes(data)
        assert_refused(path, words)
    with zipfile.ZipFile(path, "w") as other:
        other.writestr("notes.txt", "hello")
    assert_refused(path, "not a torch checkpoint")


def test_a_directory_that_claims_too_much(path):
    save([randn(50), randn(50, seed=1)], path)
    sound = path.read_bytes()
    entry = sound.rindex(b"archive/data/1") - zip_layout.CENTRAL.size
    end = len(sound) - zip_layout.END.size
    for offset, value, words in [
        (entry + 20, struct.pack("<2I", 3 * GIB, 3 * GIB), "more bytes than it has room"),
        (entry + 24, struct.pack("<I", 3 * GIB), "two different sizes"),
        (entry + 24, struct.pack("<I", 2**32 - 1), "zip64"),
        (entry + 42, struct.pack("<I", 0), "more bytes than it has room"),
        (entry + 46 + 13, b"0", "two records"),
        (end + 10, struct.pack("<H", 60_000), "claims more"),
        (end + 12, struct.pack("<I", 3 * GIB), "claims more"),
    ]:
        path.write_bytes(sound[:offset] + value + sound[offset + len(value) :])
        assert_refused(path, words)


@pytest.mark.parametrize(
    ("count", "words"),
    [(2**64 - 1, "claims more"), (10_000_001, "the limit is"), (10_000_000, "broken entry")],
)
def test_a_huge_directory_of_nothing(path, count, words):
    with path.open("wb") as file:
        file.write(zip_layout.LOCAL_MAGIC)
        file.seek(8 * GIB)
        fields = (zip_layout.END64_MAGIC, 44, 45, 45, 0, 0, count, count, 8 * GIB - 4, 4)
        file.write(zip_layout.END64.pack(*fields))
        file.write(zip_layout.LOCATOR.pack(zip_layout.LOCATOR_MAGIC, 0, 8 * GIB, 1))
        file.write(zip_layout.END.pack(zip_layout.END_MAGIC, *[0] * 7))
    assert_refused(path, words)


def test_a_pickle_that_wants_more_than_its_record(path, tmp_path):
    save(torch.zeros(77), tmp_path / "sound.pt")
    with zipfile.ZipFile(tmp_path / "sound.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 8 if "/data/" in name else None])
    with pytest.raises(ferry.FormatError, match="has 8 bytes, not 308"):
        load(path)


def test_outlining_a_pickle_allocates_nothing_that_it_only_claims():
    huge = (2**33).to_bytes(8, "little")

    def outline_all():
        for pickled in (b"Nr\xff\xff\xff\x7f.", b"\x96" + huge, b"\x8e" + huge, b"\x8d" + huge):
            with contextlib.suppress(ferry.FormatError):
                zip_outline.outline(pickled, "")

    assert peak_growth(outline_all) < 32 * MIB


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_verify_misses_no_storage_that_the_pickle_names(path, tmp_path, method):
    save({"a": torch.ones(3), torch.ones(4): "a key"}, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as old, zipfile.ZipFile(path, "w", method) as new:
        for name in old.namelist():
            if name != "archive/data/1":
                new.writestr(name, old.read(name))
    with pytest.raises(ferry.FormatError, match="no record 'data/1'"):
        ferry.verify(path)
