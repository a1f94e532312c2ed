"""Saves that fail or are killed, and the memory that saving and loading take."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from support import GIB, MIB, fork, in_new_process, memory_status, require

import tensorferry as ferry
from tensorferry._native import default_engine
from tensorferry.numpy import load_file, save_file


def state(step, count=4, size=MIB):
    return {str(index): np.full(size, step % 256, np.uint8) for index in range(count)}


def peak_growth(call):
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    result = call()
    return memory_status("VmHWM") - before, result


@in_new_process
def test_a_full_disk_leaves_the_old_file(path, device):
    save_file(state(1), path)
    old = path.read_bytes()
    for fault, offset in [("errno", 2 * MIB), ("errno", 0), ("fsync_errno", 0), ("close_errno", 0)]:
        device.bad_offset = offset
        setattr(device, fault, errno.ENOSPC)
        with pytest.raises(OSError) as caught:
            save_file(state(2), path)
        setattr(device, fault, 0)
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
        assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


@in_new_process
def test_memory_is_the_tensors_and_staging_and_comes_back_one_by_one(path):
    size = 3 * MIB // 2 + 1
    save_file(state(1, 40, size), path)  # Touches the staging memory.
    load_file(path)
    arrays = state(2, 200, size)
    arrays["strided"] = np.ones((5000, 5000), ">f4").T
    total = sum(array.nbytes for array in arrays.values())
    allowance = default_engine().staging_bytes + 20 * MIB
    assert total > 4 * allowance

    assert peak_growth(lambda: save_file(arrays, path))[0] < allowance
    assert peak_growth(lambda: ferry.verify(path))[0] < allowance
    growth, loaded = peak_growth(lambda: load_file(path))
    assert growth < total + allowance
    before = memory_status("VmRSS")
    for index in range(0, 200, 2):
        del loaded[str(index)]
    assert before - memory_status("VmRSS") > 0.95 * 100 * size
    assert all((loaded[str(index)] == 2).all() for index in range(1, 200, 2))
    fork(lambda: np.testing.assert_array_equal(loaded["1"], 2))()


def test_load_model_needs_no_second_copy(path):
    torch, ours = require("torch"), require("tensorferry.torch")
    model = torch.nn.ParameterList([torch.ones(8 * MIB) for _ in range(8)])
    ours.save_model(model, path)
    model[3].data.zero_()
    assert peak_growth(lambda: ours.load_model(model, path))[0] < 128 * MIB
    assert model[3].all()


def test_tensors_that_are_kept_do_not_change_with_the_next_load(path):
    count = 8 * default_engine().staging_bytes // MIB * 16
    save_file(state(1, count, MIB // 16), path)
    kept = load_file(path)
    save_file(state(2, count // 8, MIB // 16), path)
    assert load_file(path)["0"].min() == 2
    assert all((array == 1).all() for array in kept.values())


@pytest.mark.slow
def test_a_tensor_past_four_gibibytes(path):
    stock = require("safetensors")
    array = np.zeros(4 * GIB + 1, np.uint8)
    array[-1] = 7
    save_file({"large": array, "after": np.array([5], np.uint8)}, path)
    with stock.safe_open(path, "np") as file:
        assert file.get_slice("large")[4 * GIB - 1 :].tolist() == [0, 7]
    loaded = load_file(path)
    assert (loaded["large"][-2:].tolist(), loaded["after"].tolist()) == ([0, 7], [5])
