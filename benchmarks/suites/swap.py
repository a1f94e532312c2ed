"""The store's disk use and time per operation, and offload()'s memory and speed.

python -m benchmarks.suites.swap store
python -m benchmarks.suites.swap memory --state 20G --no-save
python -m benchmarks.suites.swap speed
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tensorferry as ferry
from benchmarks.harness import memory
from benchmarks.harness.timing import Contender, interleave, seconds, speed_ratio
from tensorferry._native import parse_size
from tensorferry.optim import offload

KIB, MIB = 1 << 10, 1 << 20
SIZES: dict[str, Callable[[random.Random], int]] = {
    "1 B to 4 KiB": lambda rng: rng.randint(1, 4 * KIB),
    "1 B to 64 KiB": lambda rng: rng.randint(1, 64 * KIB),
    "16 B to 1 MiB, log-uniform": lambda rng: int(2 ** rng.uniform(4, 20)),
}


class Churn:
    """Random puts and deletes that keep a store near a number of keys."""

    def __init__(self, directory: Path, keys: int, size: Callable[[random.Random], int]) -> None:
        self.store = ferry.Store(directory)
        self._target, self._size = keys, size
        self._rng, self._data = random.Random(0), memoryview(random.Random(0).randbytes(MIB))
        self._keys: list[int] = []
        self._requests: deque[ferry.Request] = deque()
        for _ in range(keys):
            self._put()
        self.run(0)

    def _put(self) -> None:
        self._keys.append(self._rng.getrandbits(62))
        self._requests.append(self.store.put(self._keys[-1], self._data[: self._size(self._rng)]))
        if len(self._requests) > 32:
            self._requests.popleft().wait()

    def run(self, operations: int) -> None:
        keys = self._keys
        for _ in range(operations):
            if self._rng.random() < (0.55 if len(keys) > self._target else 0.45):
                at = self._rng.randrange(len(keys))
                keys[at], keys[-1] = keys[-1], keys[at]
                del self.store[keys.pop()]
            else:
                self._put()
        while self._requests:
            self._requests.popleft().wait()


def measure_store(directory: Path) -> None:
    print("| Values | Disk ÷ live bytes: median | Worst |\n|---|---|---|")
    for name, size in SIZES.items():
        churn, ratios = Churn(directory, 3000, size), []
        for _ in range(1000):
            churn.run(100)
            stats = churn.store.stats()
            ratios.append(stats["disk_bytes"] / stats["live_bytes"])
        print(f"| {name} | {statistics.median(ratios):.3f} | {max(ratios):.3f} |", flush=True)

    operations = 5000
    churns = {keys: Churn(directory, keys, lambda _: 4 * KIB) for keys in (1000, 10_000, 200_000)}
    turns = {keys: Contender(partial(churn.run, operations)) for keys, churn in churns.items()}
    print("\n| Keys | µs per put or delete of 4 KiB |\n|---|---|")
    for keys, samples in interleave(turns, rounds=7).items():
        print(f"| {keys:,} | {seconds(samples, 1e6 / operations):.1f} |")


def adam(state_bytes: int, param_bytes: int) -> torch.optim.Optimizer:
    """Its parameters share their memory and their gradient, so that only the state is large."""
    values, gradient = torch.ones(param_bytes // 4), torch.ones(param_bytes // 4)
    params = [values.detach().requires_grad_() for _ in range(state_bytes // (2 * param_bytes))]
    for param in params:
        param.grad = gradient
    return torch.optim.Adam(params)


def measure_memory(directory: Path, state: int, param: int, limit: int, saves: bool) -> None:
    adam(2 * MIB, MIB).step()  # loads torch's code, which is not to be counted
    optimizer = adam(state, param)
    memory.reset_peak()
    before = memory.resident()
    swapped = offload(optimizer, directory, limit)
    stages: dict[str, Callable[[], object]] = {"first step": swapped.step, "step": swapped.step}
    if saves:
        stages["save_state"] = partial(swapped.save_state, directory / "state")
        stages["load_state"] = partial(swapped.load_state, directory / "state")
    for name, stage in stages.items():
        start = time.perf_counter()
        stage()
        grown = (memory.peak() - before) / MIB
        print(f"{name}: {time.perf_counter() - start:.1f} s, peak growth so far {grown:.0f} MiB")


def measure_speed(directory: Path, state: int, param: int, limit: int) -> None:
    store, chunks = ferry.Store(directory), [ferry.empty(16 * MIB) for _ in range(8)]
    count = state // len(chunks[0])
    for key in range(count):
        store.put(key, chunks[0]).wait()

    def move_only() -> None:
        for first in range(0, count, len(chunks)):
            pairs = list(zip(range(first, count), chunks, strict=False))
            for move in (store.get, store.put):
                for request in [move(key, chunk) for key, chunk in pairs]:
                    request.wait()

    contenders = {
        "Reading and writing the state alone": Contender(move_only),
        "offload(Adam)": Contender(offload(adam(state, param), directory, limit).step),
        "Adam in memory": Contender(adam(state, param).step),
    }
    samples = interleave(contenders, rounds=3)
    print("| Step | Seconds | Speed ÷ the first |\n|---|---|---|")
    for name, own in samples.items():
        ratio = speed_ratio(own, next(iter(samples.values())))
        print(f"| {name} | {seconds(own):.2f} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["store", "memory", "speed"])
    parser.add_argument("--dir", type=Path, default=Path("build"), help="on the drive to test")
    parser.add_argument("--state", type=parse_size, default="2G", help="Adam's state in all")
    parser.add_argument("--param", type=parse_size, default="8M", help="each parameter's size")
    parser.add_argument("--memory-limit", type=parse_size, default="256M")
    parser.add_argument("--no-save", action="store_true", help="saving doubles the disk needed")
    options = parser.parse_args()
    sizes = options.state, options.param, options.memory_limit
    options.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        if options.what == "store":
            measure_store(Path(directory))
        elif options.what == "memory":
            measure_memory(Path(directory), *sizes, saves=not options.no_save)
        else:
            measure_speed(Path(directory), *sizes)


if __name__ == "__main__":
    main()
