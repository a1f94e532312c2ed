"""Loads that are done in turns with the stock library or another of ours, and checked."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

import tensorferry.torch as ft
from benchmarks.harness import buffers, disk, memory, state_dicts, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.state_dicts import State
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Contender, Sample
from benchmarks.suites.loads import ranks

RANKS = 4
_SMALL_FILE_TENSORS = 2
_SMALL_FILE_SIZE = 64 << 10


class Line(NamedTuple):
    """Figures for each round. Less is better."""

    work: str
    ours: list[float]
    other: str
    others: list[float]


def _ms(samples: list[Sample]) -> list[float]:
    return [1e3 * sample.seconds for sample in samples]


class Races:
    def __init__(self, directory: Path, size: int, rounds: int, small_share: float) -> None:
        self._directory, self._rounds, self._small_share = directory, rounds, small_share
        self._state = state_dicts.transformer(size)
        self._size = state_dicts.nbytes(self._state)
        self._path = directory / "model.safetensors"
        ft.save_file(self._state, self._path)
        self._lead_in = disk.LeadIn(directory, max(MIB, self._size // 8 // MIB * MIB))

    def mapped(self) -> Iterator[Line]:
        """The file is the stock library's, so there is nothing to check."""
        path = self._directory / "stock.safetensors"
        safetensors.torch.save_file(self._state, path)
        loads = {
            "ours": functools.partial(ft.load_file, path, mmap=True),
            "stock": functools.partial(safetensors.torch.load_file, path),
        }
        cold = self._race_cold(path, loads)
        warm = self._race(loads, lambda: disk.read_through_cache(path))
        path.unlink()
        for label, samples in (("warm", warm), ("cold", cold)):
            work = f"`mmap=True`, {label}, ms"
            yield Line(work, _ms(samples["ours"]), "stock", _ms(samples["stock"]))

    def in_turn(self) -> Iterator[Line]:
        def one_by_one(open_file: Any) -> State:
            with open_file(self._path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

        loads = {
            "ours": functools.partial(one_by_one, ft.safe_open),
            "`load_file`": functools.partial(ft.load_file, self._path),
            "stock": functools.partial(one_by_one, safetensors.safe_open),
        }
        samples = self._race_cold(self._path, loads)
        ours = _ms(samples.pop("ours"))
        for other, each in samples.items():
            yield Line("`get_tensor` for each name, cold, ms", ours, other, _ms(each))

    def checksums(self) -> Iterator[Line]:
        loads = {
            str(check): functools.partial(ft.load_file, self._path, check=check)
            for check in (True, False)
        }
        checked, unchecked = (
            [1e12 * sample.cpu_seconds / self._size for sample in samples]
            for samples in self._race_cold(self._path, loads).values()
        )
        yield Line("Checked, cold, CPU ms a GB", checked, "`check=False`", unchecked)

    def small_files(self) -> Iterator[Line]:
        count = max(1, round(200 * self._small_share))
        shape = (count, _SMALL_FILE_TENSORS, _SMALL_FILE_SIZE // _SMALL_FILE_TENSORS // 256, 64)
        values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        paths = [self._directory / f"small-{at}.safetensors" for at in range(count)]
        expected = {}
        for path, rows in zip(paths, values, strict=True):
            tensors = {f"{path.stem}.{at}": row for at, row in enumerate(rows)}
            ft.save_file(tensors, path)
            expected.update(tensors)

        def load_each(load: Callable[[Path], State]) -> State:
            return {name: tensor for path in paths for name, tensor in load(path).items()}

        ways = {"ours": ft.load_file, "stock": safetensors.torch.load_file}
        yield self._third_pass(f"{count} files of 64 KiB", load_each, ways, expected, paths)

    def slices(self) -> Iterator[Line]:
        count = max(1, round(3000 * self._small_share))
        name, table = next(iter(self._state.items()))
        rows = random.Random(0).choices(range(len(table)), k=count)
        expected = {str(at): table[row : row + 1] for at, row in enumerate(rows)}

        def take_rows(open_file: Any) -> State:
            with open_file(self._path, "pt") as file:
                part = file.get_slice(name)
                return {str(at): part[row : row + 1] for at, row in enumerate(rows)}

        ways = {"ours": ft.safe_open, "stock": safetensors.safe_open}
        yield self._third_pass(f"{count:,} row slices", take_rows, ways, expected, [self._path])

    def ranks(self) -> Iterator[Line]:
        expected = state_dicts.fingerprint(self._state)
        ways = (ranks.OWNED, ranks.MAPPED, ranks.STOCK)
        costs: dict[str, list[list[ranks.Cost]]] = {way: [] for way in ways}

        def prepare() -> None:
            disk.drop_cache(self._path)
            buffers.warm_free_memory((RANKS + 2) * self._size)

        def finish(group: ranks.Ranks, way: str) -> None:
            costs[way].append(group.costs())
            group.clear()
            if any(cost.fingerprint != expected for cost in costs[way][-1]):
                raise WrongBytesError(f"{self._path} and the state differ")

        with contextlib.ExitStack() as stack:
            # Processes of its own for each, since what one way leaves behind would count for all.
            groups = {way: stack.enter_context(ranks.started(RANKS, self._path)) for way in ways}
            for group in groups.values():
                group.clear()  # It answers once it has started.
            for group in groups.values():
                group.begin()
            samples = timing.interleave(
                {
                    way: Contender(
                        functools.partial(group.load, way),
                        prepare,
                        functools.partial(finish, group, way),
                    )
                    for way, group in groups.items()
                },
                rounds=self._rounds,
                before_each=self._lead_in.for_reads,
            )

        def megabytes(way: str, field: str) -> list[float]:
            return [sum(getattr(cost, field) for cost in turn) / 1e6 for turn in costs[way][1:]]

        for way, label in ((ranks.OWNED, "Four ranks"), (ranks.MAPPED, "Four ranks, `mmap=True`")):
            yield Line(f"{label}, cold, ms", _ms(samples[way]), "stock", _ms(samples[ranks.STOCK]))
            file_size = [self._path.stat().st_size / 1e6] * self._rounds
            yield Line(f"{label}, MB read", megabytes(way, "bytes_read"), "the file", file_size)
            held = megabytes(way, "memory"), megabytes(ranks.STOCK, "memory")
            yield Line(f"{label}, MB of memory", held[0], "stock", held[1])

    def _third_pass(
        self,
        work: str,
        run: Callable[[Any], State],
        ways: Mapping[str, Any],
        expected: State,
        paths: list[Path],
    ) -> Line:
        """Each starts cold, so the cache holds only what its own two passes have left there."""

        def two_passes(load: Callable[[], State]) -> None:
            for path in paths:
                disk.drop_cache(path)
            for _ in range(2):
                state_dicts.touch(load())

        loads = {name: functools.partial(run, way) for name, way in ways.items()}
        contenders = {
            name: self._contender(load, expected, functools.partial(two_passes, load))
            for name, load in loads.items()
        }
        samples = timing.interleave(contenders, rounds=self._rounds)
        return Line(f"{work}, third pass, ms", _ms(samples["ours"]), "stock", _ms(samples["stock"]))

    def _race_cold(
        self, path: Path, loads: Mapping[str, Callable[[], State]]
    ) -> dict[str, list[Sample]]:
        def prepare() -> None:
            disk.drop_cache(path)
            memory.forget_freed()
            buffers.warm_free_memory(2 * self._size)

        return self._race(loads, prepare, self._lead_in.for_reads)

    def _race(
        self,
        loads: Mapping[str, Callable[[], State]],
        prepare: Callable[[], object],
        before_each: Callable[[], object] = timing.nothing,
    ) -> dict[str, list[Sample]]:
        contenders = {
            name: self._contender(load, self._state, prepare) for name, load in loads.items()
        }
        return timing.interleave(contenders, rounds=self._rounds, before_each=before_each)

    @staticmethod
    def _contender(
        load: Callable[[], State], expected: State, prepare: Callable[[], object]
    ) -> Contender:
        loaded: list[State] = []

        def run() -> None:
            loaded.append(load())
            state_dicts.touch(loaded[0])

        def check() -> None:
            if not state_dicts.same(loaded.pop(), expected):
                raise WrongBytesError("what was loaded and the state differ")

        return Contender(run, prepare, check)
