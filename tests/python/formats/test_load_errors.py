"""Loads that are given the wrong thing, and errors under the originals' `except` clauses."""

import os
import pickle
import warnings

import pytest
import safetensors.torch
import torch
from safetensors import SafetensorError
from safetensors_support import assert_same
from support import MIB, count_descriptors
from zip_support import randn

import tensorferry as ferry
import tensorferry.numpy
import tensorferry.torch as ft

STATE = {"w": randn(40, 50), "steps": torch.arange(3)}


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m"])
def test_load_goes_by_content(tmp_path, name):
    path = tmp_path / name
    for save in (ft.save_file, safetensors.torch.save_file, torch.save):
        save(STATE, path)
        for options in ({}, {"mmap": True}, {"map_location": torch.device("cpu")}):
            assert_same(ft.load(path, weights_only=True, **options), STATE)
        assert ft.load(path, "meta")["w"].is_meta


def test_load_of_safetensors_refuses_a_function_as_torch_does(path):
    ft.save_file(STATE, path)
    with pytest.raises(RuntimeError, match="map_location must be a device"):
        ft.load(path, lambda storage, _: storage)


def test_save_warns_that_a_safetensors_name_gets_a_zip(tmp_path):
    with pytest.warns(UserWarning, match="save_file") as caught:
        ft.save(STATE, tmp_path / "m.safetensors")
    assert [each.filename for each in caught] == [__file__]
    assert_same(torch.load((tmp_path / "m.safetensors").rename(tmp_path / "m.pt")), STATE)
    with warnings.catch_warnings(action="error"):
        ft.save(STATE, tmp_path / "m.pt")


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("load", [ft.load, ft.load_file, ft.safe_open, tensorferry.numpy.load_file])
def test_contents_in_place_of_a_path_name_the_calls_for_bytes(load, kind):
    with pytest.raises(ValueError, match=r"safetensors\.torch\.load\(data\)"):
        load(kind(safetensors.torch.save(STATE)))


def test_save_without_a_path_names_the_call_for_bytes_and_bytes_are_still_a_path(path):
    for arguments in [(), ({"format": "pt"},)]:
        with pytest.raises(TypeError, match=r"safetensors\.torch\.save\(tensors\)"):
            ft.save(STATE, *arguments)
    ft.save(STATE, f=os.fsencode(path))
    assert_same(ft.load(os.fsencode(path)), STATE)


def error_of(load, path):
    try:
        load(path)
    except Exception as error:
        return error
    raise AssertionError(f"{load} took {path.stat().st_size} bytes")


def open_it(path):
    return ft.safe_open(path, "pt")


def load_model(path):
    return ft.load_model(torch.nn.Linear(1, 1), path)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
@pytest.mark.parametrize(
    "load", [ft.load_file, ft.load, tensorferry.numpy.load_file, open_it, load_model]
)
def test_a_cut_off_safetensors_file_raises_what_the_stock_library_does(tmp_path, load, size):
    ft.save_file(STATE, path := tmp_path / "m.safetensors")
    path.write_bytes(path.read_bytes()[:size])
    assert isinstance(error_of(safetensors.torch.load_file, path), SafetensorError)
    error = error_of(load, path)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, SafetensorError)
        assert isinstance(each, ferry.FormatError)
        assert str(path) in str(each)


@pytest.mark.parametrize("size", [0, 2, 100, -1])
def test_a_cut_off_zip_raises_what_torch_does(path, size):
    ft.save(STATE, path)
    path.write_bytes(path.read_bytes()[:size])
    error, original = error_of(ft.load, path), error_of(torch.load, path)
    assert isinstance(error, ferry.FormatError)
    assert isinstance(error, RuntimeError)
    # For some lengths torch lets a failed seek out.
    assert isinstance(error, type(original)) or isinstance(original, OSError)


def test_other_mistakes_raise_what_the_stock_library_does(path):
    ft.save_file(STATE, path)
    for open_file in (safetensors.safe_open, ft.safe_open):
        with open_file(path, "pt") as file:
            for mistake in (file.get_tensor, file.get_slice):
                with pytest.raises(SafetensorError):
                    mistake("absent")
        with pytest.raises(SafetensorError):
            file.keys()
        with pytest.raises(SafetensorError):
            open_file(path, "fortran")
        with pytest.raises(FileNotFoundError):
            open_file(path.with_name("absent"), "pt")


@pytest.mark.parametrize(
    ("save", "load", "options"),
    [
        (ft.save, ft.load, {}),
        (ft.save_file, ft.load_file, {}),
        (ft.save_file, ft.load_file, {"dtype": torch.half}),
        (ft.save_file, ft.load_file, {"mmap": True}),
        (ft.save_file, ft.load_file, {"mmap": True, "check": False}),
    ],
)
def test_a_file_truncated_during_a_load_is_a_format_error(path, monkeypatch, save, load, options):
    save({"w": randn(MIB)}, path)
    parsed = tensorferry._formats.safetensors.reader.SafetensorsReader, "_take_header"
    owner, name = (
        (tensorferry.torch._zip.loading._Reader, "__init__") if save is ft.save else parsed
    )
    original = getattr(owner, name)

    def then_truncate(*arguments):
        original(*arguments)
        os.truncate(path, MIB)

    monkeypatch.setattr(owner, name, then_truncate)
    before = count_descriptors()
    with pytest.raises(ferry.FormatError, match=path.name) as caught:
        load(path, **options)
    assert isinstance(caught.value, EOFError)
    assert count_descriptors() == before


def test_a_file_truncated_under_a_handle_is_a_format_error(path):
    ft.save_file(STATE, path)
    with ft.safe_open(path, "pt") as file:
        os.truncate(path, 4096)
        for index in (..., 3, (slice(None), 3)):
            with pytest.raises(ferry.FormatError):
                file.get_slice("w")[index]
