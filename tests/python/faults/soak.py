"""The long runs of `make soak`. FERRY_SOAK_SECONDS shortens the mixed one."""

import ctypes
import gc
import itertools
import os
import random
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from fork_server import in_forked_process
from kills import kill_while_saving
from saves import KINDS, do_everything
from support import MIB, count_descriptors, count_threads, memory_status

import tensorferry as ferry

pytestmark = pytest.mark.timeout(3600)
KILLS = 1000
SECONDS = int(os.environ.get("FERRY_SOAK_SECONDS", 600))
MOST_GROWTH = 8 * MIB


@pytest.mark.parametrize("name", KINDS)
@in_forked_process
def test_sigkill(tmp_path, name):
    kill_while_saving(tmp_path, name, -(-KILLS // len(KINDS)))


def churn(folder, chance):
    """Large transfers, cancellations and failures, on an engine that comes and goes."""
    data = chance.randbytes(chance.randrange(1, 4 * MIB))
    with ferry.Engine(backend=chance.choice(["uring", "aio", "threads"])) as engine:
        ferry.write(folder / "data", data, durable=False, engine=engine)
        with ferry.File(folder / "data", engine=engine) as file:
            for _ in range(20):
                file.read(ferry.empty(len(data))).cancel()
                file.read(bytearray(1), len(data))
            with pytest.raises(EOFError):
                file.read(bytearray(len(data) + 1)).wait()
    assert ferry.read(folder / "data", bytearray(len(data))) == data


def swap(store, model, chance):
    for _ in range(50):
        key = chance.randrange(64)
        if key in model:
            store.get(key, found := bytearray(len(model[key]))).wait()
            assert found == model[key]
        model[key] = chance.randbytes(chance.randrange(50_000))
        store.put(key, model[key])


def readings():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return memory_status("VmRSS"), count_descriptors(), count_threads()


@in_forked_process
def test_memory_and_descriptors_stay_flat(tmp_path):
    warnings.simplefilter("ignore")
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
    chances, model, samples = [random.Random(seed) for seed in (0, 1)], {}, []
    start = time.monotonic()
    with ferry.Store(tmp_path) as store, ThreadPoolExecutor(4) as pool:
        for rounds in itertools.count(1):
            jobs = [pool.submit(do_everything, folder, rounds % 1000) for folder in folders]
            jobs.append(pool.submit(churn, tmp_path, chances[0]))
            jobs.append(pool.submit(swap, store, model, chances[1]))
            for job in jobs:
                job.result()
            elapsed = time.monotonic() - start
            if elapsed > (len(samples) + 1) * SECONDS / 100:
                samples.append(readings())
            if len(samples) == 100:
                break

    # Medians of each tenth, of which the first is for warming up.
    tenths = [samples[at : at + 10] for at in range(10, 100, 10)]
    memory, descriptors, threads = (
        [statistics.median_low(sample[field] for sample in tenth) for tenth in tenths]
        for field in range(3)
    )
    print(f"{rounds} rounds; MiB {[m // MIB for m in memory]}; descriptors {descriptors}")
    assert max(memory) - memory[0] < MOST_GROWTH
    assert len(set(descriptors)) == 1
    assert max(threads) <= threads[0] + 2, threads
