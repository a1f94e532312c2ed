"""The formats without torch. Reading pickles leans on the insides of Python, which move."""

from pathlib import Path

import pytest
from support import require

import tensorferry as ferry

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(("name", "items"), [("0.1.0.pt", 3), ("0.1.0-dcp", 4)])
def test_checkpoints_are_verified(name, items):
    assert ferry.verify(DATA / name).checksummed == items


def test_a_damaged_tensor_is_named(path):
    np = require("numpy")
    weight = np.arange(15, dtype=np.float32).tobytes()
    path.write_bytes((DATA / "0.1.0.pt").read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(ferry.ChecksumError, match="tensor 'weight'"):
        ferry.verify(path)


def test_numpy_arrays_pass_through_safetensors(path):
    np, ours = require("numpy"), require("tensorferry.numpy")
    array = np.arange(300_000.0).reshape(500, 600).T
    ours.save_file({"a": array}, path)
    np.testing.assert_array_equal(ours.load_file(path)["a"], array, strict=True)
    assert ferry.verify(path).checksummed == 1
