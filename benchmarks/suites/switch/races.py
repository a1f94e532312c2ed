"""transformers' own calls, done in turns with the stock library or the limit, and checked."""

import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

import tensorferry
from benchmarks.contenders.limit import Limit
from benchmarks.harness import buffers, disk, memory, state_dicts, timing
from benchmarks.harness.buffers import MIB
from benchmarks.harness.state_dicts import State
from benchmarks.harness.tasks import Work, WrongBytesError
from benchmarks.harness.timing import Contender, Sample
from benchmarks.suites.switch import models
from tensorferry.optim import AdamW

_WEIGHTS = "model.safetensors"
_FILES = {"a published file": False, "our checksums": True}  # Whether the switch saved it.


class Line(NamedTuple):
    work: str
    ours: list[Sample]
    other: str
    others: list[Sample]


def _under_switch(contender: Contender) -> Contender:
    """Switching takes long enough for the drive to rest, so it comes before the lead-in."""

    def prepare() -> None:
        tensorferry.install()
        contender.prepare()

    def finish() -> None:
        tensorferry.uninstall()
        contender.finish()

    return Contender(contender.run, prepare, finish)


def _check(found: State, expected: State) -> None:
    if not state_dicts.same(found, expected):
        raise WrongBytesError("what was loaded and what was saved differ")


class Races:
    def __init__(self, directory: Path, size: int, rounds: int) -> None:
        self._directory, self._size, self._rounds = directory, size, rounds
        self.limit = Limit()
        self._lead_in = disk.LeadIn(directory, max(MIB, size // 8 // MIB * MIB))

    def cold_loads(self) -> Iterator[Line]:
        return self._loads("cold", disk.drop_cache, self._lead_in.for_reads)

    def warm_loads(self) -> Iterator[Line]:
        return self._loads("warm", disk.read_through_cache, timing.nothing)

    def _loads(
        self, label: str, ready: Callable[[Path], None], before_each: Callable[[], None]
    ) -> Iterator[Line]:
        model, folder = models.llama(self._size, torch.bfloat16), self._directory / "model"
        loaded: list[Any] = []

        def prepare() -> None:
            disk.drop_cache(folder / _WEIGHTS)  # So that nobody inherits another's large pages.
            memory.forget_freed()
            buffers.warm_free_memory(2 * self._size)
            ready(folder / _WEIGHTS)

        def load() -> None:
            loaded.append(type(model).from_pretrained(folder))
            state_dicts.touch(loaded[0].state_dict())

        def check() -> None:
            _check(loaded.pop().state_dict(), model.state_dict())

        stock = Contender(load, prepare, check)
        contenders = {True: _under_switch(stock), False: stock}
        for kind, is_ours in _FILES.items():
            if is_ours:
                tensorferry.install()
            model.save_pretrained(folder)
            tensorferry.uninstall()
            samples = timing.interleave(contenders, rounds=self._rounds, before_each=before_each)
            shutil.rmtree(folder)
            yield Line(
                f"`from_pretrained`, {label}, {kind}", samples[True], "stock", samples[False]
            )

    def save_pretrained(self) -> Iterator[Line]:
        model, folder = models.llama(self._size, torch.bfloat16), self._directory / "model"

        def check() -> None:
            _check(safetensors.torch.load_file(folder / _WEIGHTS), model.state_dict())

        ours, limit = self._race_saves(
            _saver(functools.partial(model.save_pretrained, folder), check, folder),
            self._limit(Work.NEW_FILE, state_dicts.nbytes(model.state_dict())),
        )
        yield Line("`save_pretrained`", ours, "the limit", limit)

    def trainer_checkpoints(self) -> Iterator[Line]:
        """A third of the size is weights."""
        model, folder = models.llama(self._size // 3, torch.float32), self._directory / "run"
        plain = torch.optim.AdamW(model.parameters())
        on_disk = AdamW(model.parameters(), swap_dir=self._directory)
        trainers = [models.trainer(model, optimizer, folder) for optimizer in (plain, on_disk)]
        on_disk.load_state_dict(plain.state_dict())
        expected = models.moments(plain.state_dict()["state"].values())

        def check() -> None:
            saved = folder / "checkpoint-1"
            _check(safetensors.torch.load_file(saved / _WEIGHTS), model.state_dict())
            states = torch.load(saved / "optimizer.pt", mmap=True)["state"]
            _check(models.moments(states.values()), expected)

        saves = [functools.partial(each._save_checkpoint, model, None) for each in trainers]
        weights = state_dicts.nbytes(model.state_dict())
        torchs, ours, write, read = self._race_saves(
            *(_saver(save, check, folder) for save in saves),
            self._limit(Work.NEW_FILE, 3 * weights),
            self._limit(Work.READ, 2 * weights),
        )
        both = [Sample(a.seconds + b.seconds, 0) for a, b in zip(write, read, strict=True)]
        yield Line("`Trainer` checkpoint, torch's AdamW", torchs, "the limit", write)
        yield Line("`Trainer` checkpoint, our AdamW", ours, "the limit", write)
        yield Line("`Trainer` checkpoint, our AdamW", ours, "the limit, with the read", both)

    def _limit(self, work: Work, size: int) -> Contender:
        bare = buffers.huge_buffer(-(-size // MIB) * MIB)
        buffers.fill(bare)
        (folder := self._directory / work.name).mkdir(exist_ok=True)
        return self.limit.contender(work, folder, bare)

    def _race_saves(self, *contenders: Contender) -> list[list[Sample]]:
        samples = timing.interleave(
            dict(enumerate(contenders)), rounds=self._rounds, before_each=self._lead_in.for_writes
        )
        return list(samples.values())


def _saver(save: Callable[[], object], check: Callable[[], None], folder: Path) -> Contender:
    """Every file and folder is then synced, the framework's own too. The first save is checked."""
    checks = [check]

    def run() -> None:
        save()
        for path in (*folder.rglob("*"), folder, folder.parent):
            disk.fsync(path)

    def finish() -> None:
        if checks:
            checks.pop()()
        shutil.rmtree(folder)

    return _under_switch(Contender(run, finish=finish))
