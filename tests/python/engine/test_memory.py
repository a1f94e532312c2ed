"""Memory beyond the caller's own is bounded, and is given back."""

import gc
import sys
from pathlib import Path

import pytest
from support import MIB, count_descriptors, in_new_process, memory_status, require

import tensorferry as ferry

np = require("numpy")


@pytest.mark.parametrize("kind", ["unaligned", "transposed", "conjugated"])
@in_new_process
def test_extra_memory_is_bounded_by_staging(path, kind):
    if kind == "conjugated":
        torch = require("torch")
        memory = torch.ones(16 * MIB, dtype=torch.complex64).conj()
    else:
        base = np.ones(128 * MIB + 1, np.uint8)[1:]
        memory = base.view("V64").reshape(2048, -1).T if kind == "transposed" else base
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_status("VmRSS")

    with ferry.Engine(staging_bytes=8 * MIB) as engine:
        ferry.write(path, memory, engine=engine, durable=False, validate=True)
        ferry.read(path, memory, engine=engine)
    assert path.stat().st_size == 128 * MIB
    assert memory_status("VmHWM") - before <= (8 + 16) * MIB


@in_new_process
def test_buffers_are_freed_one_by_one_with_their_last_users():
    users = [
        np.from_dlpack(ferry.empty(64 * MIB)),
        np.frombuffer(ferry.empty(64 * MIB), np.uint8),
        ferry.empty(64 * MIB),
    ]
    for index in range(3):
        np.asarray(users[index]).fill(1)
    users[2] = users[2].__dlpack__()  # A capsule that nobody consumes.
    while users:
        before = memory_status("VmRSS")
        users.pop()
        assert before - memory_status("VmRSS") > 60 * MIB


@in_new_process
def test_calls_and_failures_leak_nothing(path):
    def exercise():
        with ferry.Engine(staging_bytes="64K") as engine:
            ferry.write(path, array.T, engine=engine, durable=False)
            with ferry.File(path, engine=engine) as file:
                file.read_many([(array.T, 0)]).wait()
                with pytest.raises(EOFError):
                    file.read(array, 1).wait()
                with pytest.raises(TypeError):
                    file.read_many([(array.T, 0), (b"read-only", 0)])
            with pytest.raises(FileNotFoundError):
                ferry.File(path.with_name("missing"), engine=engine)
            engine.stats()

    def census():
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(array), count_descriptors()

    array = np.zeros((3, 5))
    for _ in range(100):
        exercise()
    blocks, *held = census()
    for _ in range(300):
        exercise()
    blocks_after, *held_after = census()
    assert held_after == held
    assert blocks_after - blocks < 250
