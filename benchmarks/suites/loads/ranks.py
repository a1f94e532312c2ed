"""Several processes on one node that load the same file at once."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import safetensors.torch

import tensorferry.torch
from benchmarks.harness import memory, state_dicts
from benchmarks.harness.state_dicts import State

STOCK, OWNED, MAPPED = "stock", "owned", "mapped"


@dataclass(frozen=True)
class Cost:
    bytes_read: int  # From the drive.
    memory: int  # Each shared page counts once among the ranks.
    fingerprint: dict[str, int]


def _load(way: str, path: Path) -> State:
    if way == STOCK:
        return safetensors.torch.load_file(path)
    return tensorferry.torch.load_file(path, mmap=way == MAPPED)


def _counters() -> tuple[int, int]:
    proportional = 1024 * memory.proc_number("/proc/self/smaps_rollup", "Pss")
    return memory.proc_number("/proc/self/io", "read_bytes"), proportional


def _serve(parent: Connection, count: int, path: Path) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(count)
    state: State = {}
    bytes_read = baseline = 0
    while order := parent.recv():
        reply = None
        if order == "begin":
            baseline = _counters()[1]
        elif order == "clear":
            state.clear()
            memory.forget_freed()
            bytes_read = _counters()[0]
        elif order == "report":
            now = _counters()
            reply = Cost(now[0] - bytes_read, now[1] - baseline, state_dicts.fingerprint(state))
        else:
            state = _load(order, path)
            state_dicts.touch(state)
        parent.send(reply)


class Ranks:
    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes

    def _ask(self, order: str) -> list[Cost]:
        for pipe in self._pipes:
            pipe.send(order)
        return [pipe.recv() for pipe in self._pipes]

    def begin(self) -> None:
        """Call it once every process has started, since they share pages. No engine has yet."""
        self._ask("begin")

    def load(self, way: str) -> None:
        self._ask(way)

    def costs(self) -> list[Cost]:
        return self._ask("report")

    def clear(self) -> None:
        self._ask("clear")


@contextlib.contextmanager
def started(count: int, path: Path) -> Iterator[Ranks]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            rank = context.Process(target=_serve, args=(theirs, count, path))
            with theirs:
                rank.start()
            stack.callback(rank.join)
            stack.callback(rank.kill)
        yield Ranks(pipes)
