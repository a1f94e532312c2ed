"""Saves, loads and snapshots of one state dict, done in turns and checked."""

import ctypes
import functools
import itertools
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path

import torch

import tensorferry.torch
from benchmarks.contenders import checkpoints as libraries
from benchmarks.contenders.checkpoints import OURS, STOCK, Load, Save
from benchmarks.contenders.limit import Limit
from benchmarks.harness import buffers, disk, memory, state_dicts, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.state_dicts import State
from benchmarks.harness.tasks import Work, WrongBytesError
from benchmarks.harness.timing import Contender, Sample

# Keyed by format and library. The limit has no format.
Samples = dict[tuple[str, str], list[Sample]]
LIMIT = ("", "limit")
SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt", "dcp": ""}


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


class Races:
    def __init__(
        self, directory: Path, state: State, limit: Limit, peers: Collection[str], rounds: int
    ) -> None:
        self._directory, self._state, self._limit = directory, state, limit
        self._peers, self._rounds = peers, rounds
        self.size = state_dicts.nbytes(state)
        self._bare = buffers.huge_buffer(-(-self.size // MIB) * MIB)
        buffers.fill(self._bare)
        self._into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        self._lead_in = disk.LeadIn(directory, max(MIB, self.size // 8 // MIB * MIB))
        self._numbers = itertools.count()

    def save(self, formats: Collection[str]) -> Samples:
        contenders = {LIMIT: self._limit_contender(Work.NEW_FILE)}
        for kind in formats:
            for library in (OURS[kind], STOCK[kind]):
                contenders[kind, library.name] = self._saver(kind, library.save)
        if "torch" in formats and "deepspeed" in self._peers:
            contenders["torch", "FastFileWriter"] = self._saver(
                "torch", libraries.fast_file_writer()
            )
        return timing.interleave(
            contenders, rounds=self._rounds, before_each=self._lead_in.for_writes
        )

    def load(self, formats: Collection[str], *, warm: bool) -> Samples:
        """Every library loads the same file, which is ours, so that its checksums get checked."""
        contenders = {LIMIT: self._copier() if warm else self._limit_contender(Work.READ)}
        paths = {kind: self._path(kind) for kind in formats}
        for kind, path in paths.items():
            OURS[kind].save(self._state, path)
            for name, load in self._loaders(kind, warm):
                contenders[kind, name] = self._loader(path, load, warm)
        before_each = timing.nothing if warm else self._lead_in.for_reads
        samples = timing.interleave(contenders, rounds=self._rounds, before_each=before_each)
        for path in paths.values():
            remove(path)
        (self._directory / "limit").unlink(missing_ok=True)
        return samples

    def stall(self, formats: Collection[str]) -> Samples:
        """The warm-up round makes the first call, so every timed one is a later call."""
        contenders = {LIMIT: self._copier()}
        for kind in formats:
            contenders[kind, "tensorferry"] = self._snapshotter(kind)
        return timing.interleave(contenders, rounds=self._rounds)

    def _loaders(self, kind: str, warm: bool) -> Iterator[tuple[str, Load]]:
        yield "tensorferry", OURS[kind].load
        owned = warm and kind == "safetensors"
        yield STOCK[kind].name, libraries.load_and_clone if owned else STOCK[kind].load
        if kind == "safetensors" and "fastsafetensors" in self._peers:
            yield "fastsafetensors", libraries.fastsafetensors_load

    def _path(self, kind: str) -> Path:
        return self._directory / f"checkpoint-{next(self._numbers)}{SUFFIXES[kind]}"

    def _check(self, loaded: State, path: Path) -> None:
        if not state_dicts.same(loaded, self._state):
            raise WrongBytesError(f"{path} and the state differ")

    def _clear_destination(self) -> None:
        for tensor in self._into.values():
            tensor.zero_()

    def _check_and_remove(self, kind: str, path: Path, checked: list[bool]) -> None:
        """The stock library reads back each contender's first file."""
        if not checked:
            self._clear_destination()
            self._check(STOCK[kind].load(path, self._into), path)
            checked.append(True)
        remove(path)

    def _saver(self, kind: str, save: Save) -> Contender:
        path = self._path(kind)
        finish = functools.partial(self._check_and_remove, kind, path, [])
        return Contender(lambda: save(self._state, path), finish=finish)

    def _loader(self, path: Path, load: Load, warm: bool) -> Contender:
        loaded: list[State] = []

        def prepare() -> None:
            if path.is_dir():
                self._clear_destination()
            for each in path.iterdir() if path.is_dir() else [path]:
                if warm:
                    disk.read_through_cache(each)
                else:
                    disk.drop_cache(each)
            memory.forget_freed()
            # For its tensors, and for the page cache if it reads through that.
            buffers.warm_free_memory(2 * self.size)

        def run() -> None:
            loaded.append(load(path, self._into))
            state_dicts.touch(loaded[0])

        return Contender(run, prepare, lambda: self._check(loaded.pop(), path))

    def _snapshotter(self, kind: str) -> Contender:
        path = self._path(kind)
        futures: list[Future[None]] = []
        checked: list[bool] = []

        def finish() -> None:
            futures.pop().result()
            self._check_and_remove(kind, path, checked)
            disk.settle(self._directory)

        return Contender(
            lambda: futures.append(tensorferry.torch.async_save(self._state, path)), finish=finish
        )

    def _copier(self) -> Contender:
        """One memcpy of as many bytes, between buffers that are already on huge pages."""
        other = buffers.huge_buffer(self.size)
        return Contender(
            lambda: ctypes.memmove(other.ctypes.data, self._bare.ctypes.data, self.size)
        )

    def _limit_contender(self, work: Work) -> Contender:
        return self._limit.contender(work, self._directory, self._bare)
