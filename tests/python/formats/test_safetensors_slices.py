"""safe_open, and reading parts of tensors."""

import random

import numpy as np
import pytest
import safetensors
import torch
from safetensors_support import assert_same, engine_count, flip_bit, random_tensor
from support import MIB, count_descriptors

import tensorferry as ferry
from tensorferry._formats.safetensors import slicing
from tensorferry.torch import safe_open, save_file


def random_index(chance, shape, steps):
    def term(length):
        bounds = [chance.choice([None, chance.randint(-length - 1, length + 1)]) for _ in "ab"]
        return chance.choice(
            [slice(None), chance.randrange(-length, length)]
            + [slice(*bounds, chance.choice(steps))] * 3
        )

    terms = [term(length) for length in shape]
    if chance.random() < 0.3:
        axis = chance.randrange(len(shape))
        terms[axis] = [chance.randrange(-shape[axis], shape[axis]) for _ in range(4)]
    start = chance.randint(0, len(terms))
    if chance.random() < 0.4:
        terms[start : start + chance.randint(0, 2)] = [...]
    if chance.random() < 0.2:
        terms.insert(start, None)
    return tuple(terms)


@pytest.mark.parametrize("framework", ["pt", "numpy"])
@pytest.mark.parametrize("shape", [(5000,), (40, 1500), (7, 9, 300), (3, 4, 5, 6)])
def test_any_index_picks_what_it_would_in_memory(path, monkeypatch, framework, shape):
    monkeypatch.setattr(slicing, "_MOST_SCRATCH", 20_000)
    monkeypatch.setattr(slicing, "_MOST_RUNS", 8)
    tensors = {str(t): random_tensor(t, *shape) for t in (torch.uint8, torch.int16, torch.int64)}
    save_file(tensors, path)
    steps = [None, 1, 2, 7, 600] + [-1, -3] * (framework == "numpy")
    chance = random.Random(len(shape))
    with safe_open(path, framework) as file:
        for name, tensor in list(tensors.items()) * 40:
            index = random_index(chance, shape, steps)
            expected = (tensor if framework == "pt" else tensor.numpy())[index]
            found = file.get_slice(name)[index]
            np.testing.assert_array_equal(found, expected, f"{index}", strict=True)


def test_agrees_with_the_stock_library(path):
    tensors = {
        "z": random_tensor(torch.bfloat16, 6, 8),
        "fp8": random_tensor(torch.float8_e4m3fn, 6, 8),
        "a": random_tensor(torch.bool, 6, 8),
    }
    save_file(tensors | {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}, path)
    mask = torch.arange(6) > 2
    indexes = [1, slice(2, 4), (..., slice(0, 8, 3)), (2, 3), mask, torch.tensor([4, 1]), []]
    # torch 2.6 can't gather float8 values, so neither library can.
    usable = dict.fromkeys(tensors, indexes)
    if torch.__version__ < "2.7":
        usable["fp8"] = indexes[:4]
    with safe_open(path, framework="pt") as ours, safetensors.safe_open(path, "pt") as stock:
        assert (ours.keys(), ours.offset_keys()) == (stock.keys(), stock.offset_keys())
        assert_same(ours.get_tensors(), stock.get_tensors())
        for name in stock.offset_keys():
            mine, theirs = ours.get_slice(name), stock.get_slice(name)
            assert (mine.get_shape(), mine.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
            assert_same({name: mine[...]}, {name: stock.get_tensor(name)})
            for index in usable.get(name, []):
                assert_same({name: mine[index]}, {name: theirs[index]})


def test_only_the_bytes_needed_are_read(path):
    tensor = random_tensor(torch.int32, 256, 16384)
    save_file({"w": tensor}, path)
    rows = torch.tensor([200, 3, 200])
    with safe_open(path) as file:
        for index in [5, slice(8, 40), slice(0, 256, 50), (..., slice(1024, 2048)), (9, 9), rows]:
            before = engine_count("read_bytes")
            part = file.get_slice("w")[index]
            assert torch.equal(part, tensor[index])
            assert 0 < engine_count("read_bytes") - before <= part.nbytes <= 2 * MIB


def test_a_slice_of_everything_is_checked(path):
    save_file({"w": torch.ones(4, 4)}, path)
    flip_bit(path, -1)
    with safe_open(path) as file:
        assert file.get_slice("w")[:3].sum() == 12
        for read in (lambda: file.get_slice("w")[:], lambda: file.get_tensor("w")):
            with pytest.raises(ferry.ChecksumError, match="'w'"):
                read()


def test_a_slice_outlives_the_block_and_then_the_file_closes(path):
    save_file({"w": torch.arange(5)}, path)
    before = count_descriptors()
    with safe_open(path) as file:
        lazy = file.get_slice("w")
    with pytest.raises(ValueError, match="closed"):
        file.get_tensor("w")
    save_file({"w": torch.zeros(9)}, path)
    assert lazy[3:].tolist() == [3, 4]
    del lazy
    assert count_descriptors() == before


def test_misuse_is_named(path):
    save_file({"w": torch.ones(4, 4)}, path)
    for arguments in [{"framework": "tf"}, {"backend": "x"}, {"framework": "np", "device": 0}]:
        with pytest.raises(ValueError, match=repr([*arguments.values()][-1])):
            safe_open(path, **arguments)
    with safe_open(path) as file:
        with pytest.raises(KeyError, match="no tensor 'x'"):
            file.get_slice("x")
        for index in [4, -5, [0, 4], (0, 0, 0), (..., ...)]:
            with pytest.raises(IndexError):
                file.get_slice("w")[index]
