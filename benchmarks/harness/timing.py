"""Time contenders in turns, so that a drive whose speed drifts treats them all alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

Key = TypeVar("Key")


def nothing() -> None:
    """The default for a step that a contender does not need."""


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float  # of the whole process: every thread, user and system


@dataclass(frozen=True)
class Contender:
    """One way to do the work. Only `run` is timed.

    A `run` that happens in another process returns its own Sample. `finish` checks the
    result, raising if it is wrong, and clears up.
    """

    run: Callable[[], object]
    prepare: Callable[[], object] = nothing
    finish: Callable[[], object] = nothing


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}}-{self.high:{spec}})"


def timed(run: Callable[[], object]) -> Sample:
    cpu_start, start = time.process_time(), time.perf_counter()
    result = run()
    sample = Sample(time.perf_counter() - start, time.process_time() - cpu_start)
    return result if isinstance(result, Sample) else sample


def turn_order(count: int, round_index: int) -> list[int]:
    """A row of a Williams square: each contender gets every place and every predecessor.

    Plain rotation would always put a contender after the same one.
    """
    zigzag = [(place + 1) // 2 if place % 2 else -(place // 2) for place in range(count)]
    order = [(step + round_index) % count for step in zigzag]
    return order[::-1] if count % 2 and round_index // count % 2 else order


def interleave(
    contenders: Mapping[Key, Contender],
    *,
    rounds: int,
    warm_up: bool = True,
    before_each: Callable[[], object] = nothing,
) -> dict[Key, list[Sample]]:
    """Give each contender one turn a round, and return its samples by round.

    `before_each` runs between a contender's `prepare` and its `run`; see `disk.LeadIn`.
    """
    keys = list(contenders)
    samples: dict[Key, list[Sample]] = {key: [] for key in keys}
    for round_index in range(-1 if warm_up else 0, rounds):
        for place in turn_order(len(keys), round_index):
            contender = contenders[keys[place]]
            contender.prepare()
            before_each()
            sample = timed(contender.run)
            contender.finish()
            if round_index >= 0:
                samples[keys[place]].append(sample)
    return samples


def fastest(candidates: Mapping[Key, Contender], *, before_each: Callable[[], object]) -> Key:
    """Try each candidate once, then let the better half race, so that luck alone can't win."""
    heats = interleave(candidates, rounds=1, warm_up=False, before_each=before_each)
    ranked = sorted(heats, key=lambda key: heats[key][0].seconds)
    finalists = {key: candidates[key] for key in ranked[: (len(ranked) + 1) // 2]}
    finals = interleave(finalists, rounds=2, warm_up=False, before_each=before_each)
    return min(finals, key=lambda key: seconds(heats[key] + finals[key]).median)


def seconds(samples: Iterable[Sample], scale: float = 1) -> Spread:
    return Spread.of(scale * sample.seconds for sample in samples)


def gb_per_s(samples: Iterable[Sample], nbytes: int) -> Spread:
    return Spread.of(nbytes / sample.seconds / 1e9 for sample in samples)


def cpu_per_gib(samples: Iterable[Sample], nbytes: int) -> Spread:
    return Spread.of(sample.cpu_seconds * 2**30 / nbytes for sample in samples)


def speed_ratio(samples: Iterable[Sample], baseline: Iterable[Sample]) -> Spread:
    """Speed as a multiple of the baseline's, pairing turns of the same round."""
    pairs = zip(samples, baseline, strict=True)
    return Spread.of(base.seconds / sample.seconds for sample, base in pairs)
