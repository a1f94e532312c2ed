"""A streamed model's passes, beside accelerate's, a resident model's and the drive's limit."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import models
from benchmarks.contenders.limit import Limit
from benchmarks.contenders.models import Passes
from benchmarks.harness import generated_models, report, timing
from benchmarks.harness.tasks import WrongBytesError
from benchmarks.harness.timing import Spread
from tensorferry.torch._stream import statistics
from tensorferry.transformers import from_pretrained

HEADER = ["Work", "Streamed", "Beside", "Its figure", "Ratio"]
Lines = list[list[str]]


def _line(work: str, ours: list[float], other: str, others: list[float]) -> list[str]:
    figures = [f"{Spread.of(each).median:.3g}" for each in (ours, others)]
    ratio = f"{Spread.of(map(operator.truediv, ours, others)):.2f}" if all(others) else None
    return [work, figures[0], other, figures[1], ratio or report.ABSENT]


def _per_second(amounts: list[float], samples: list[timing.Sample]) -> list[float]:
    return [amount / sample.seconds for amount, sample in zip(amounts, samples, strict=True)]


def _gigabytes(passes: Passes) -> list[float]:
    return [count / 1e9 for count in passes.bytes_read[1:]]


def _check(ours: Passes, other: Passes) -> None:
    """bfloat16 sums round with their weights' alignment, so the logits are close, not equal."""
    for mine, theirs in zip(ours.logits, other.logits, strict=True):
        if not torch.dist(mine.float(), theirs.float()) <= 0.1 * theirs.float().norm():
            raise WrongBytesError("the streamed model gave other logits")


@dataclass
class Races:
    folder: Path
    size: int
    memory_limit: int
    rounds: int

    def tokens(self) -> Lines:
        """One token a pass, so that the drive sets the pace."""
        streamed = from_pretrained(self.folder, memory_limit=self.memory_limit)
        offloaded = models.offloaded(self.folder, self.memory_limit, self.folder / "offload")
        ours = Passes(streamed, self.folder, count=2, lead_in=True)
        theirs = Passes(offloaded, self.folder)
        file = models.weight_files(self.folder)[0]
        limit, size = models.read_at_the_limit(Limit(), file, self.size - self.memory_limit)
        contenders = {"ours": ours.contender(), "theirs": theirs.contender(), "limit": limit}
        contenders["overlap"] = models.beside_a_pass(limit, models.resident(self.folder))
        samples = timing.interleave(contenders, rounds=self.rounds)
        _check(ours, theirs)

        rate = _per_second(_gigabytes(ours), samples["ours"])
        their_rate = _per_second(_gigabytes(theirs), samples["theirs"])
        most, overlapped = (
            _per_second([size / 1e9] * self.rounds, samples[name]) for name in ("limit", "overlap")
        )
        speed, their_speed = (
            _per_second([1] * self.rounds, samples[name]) for name in ("ours", "theirs")
        )
        return [
            _line("Reading, GB/s", rate, "the limit", most),
            _line("Reading, GB/s", rate, "the limit, during a resident pass", overlapped),
            _line("Reading, GB/s", rate, "accelerate", their_rate),
            _line("Tokens a second", speed, "accelerate", their_speed),
            _line("GB read a token", _gigabytes(ours), "accelerate", _gigabytes(theirs)),
            _line(
                "GB read a token", _gigabytes(ours), "the model", [self.size / 1e9] * self.rounds
            ),
        ]

    def compute_bound(self) -> Lines:
        return [self._beside_resident("64 tokens a pass", self.memory_limit, tokens=64, count=1)]

    def fitting(self) -> Lines:
        return [self._beside_resident("A model that fits", 2 * self.size, tokens=1, count=4)]

    def _beside_resident(self, work: str, limit: int, *, tokens: int, count: int) -> list[str]:
        ours, theirs = (
            Passes(model, self.folder, tokens=tokens, count=count)
            for model in (
                from_pretrained(self.folder, memory_limit=limit),
                models.resident(self.folder),
            )
        )
        contenders = {"ours": ours.contender(), "theirs": theirs.contender()}
        samples = timing.interleave(contenders, rounds=self.rounds)
        _check(ours, theirs)
        speed, their_speed = (_per_second([tokens] * self.rounds, samples[n]) for n in contenders)
        return _line(f"{work}, tokens a second", speed, "resident", their_speed)

    def experts(self) -> Lines:
        """A mixture of half the size: with next to nothing resident, and in a quarter of it."""
        folder, config = self.folder / "mixture", generated_models.qwen3_moe(self.size // 2)
        size = generated_models.write(config, folder)
        reference = Passes(models.resident(folder), folder)
        streamed = {share: from_pretrained(folder, memory_limit=size // share) for share in (64, 4)}
        ours = {share: Passes(model, folder, count=8) for share, model in streamed.items()}
        contenders = {share: passes.contender() for share, passes in ours.items()}
        timing.interleave(contenders | {1: reference.contender()}, rounds=self.rounds)
        lines = []
        for share, passes in ours.items():
            _check(passes, reference)
            needed = _not_resident(config, statistics(streamed[share])["resident_bytes"]) / 1e9
            work = f"Experts in 1/{share} of their size, GB read a token"
            lines.append(_line(work, _gigabytes(passes), "needed", [needed] * self.rounds))
        return lines


def _not_resident(config: Any, resident_bytes: int) -> float:
    """Of a token's weights, if the dense ones are kept first and every expert is as likely."""
    dense = experts = 0
    for name, shape in generated_models.shapes(config):
        size = math.prod(shape) * generated_models.DTYPE.itemsize
        if ".experts." in name:
            experts += size
        elif "embed_tokens" not in name:
            dense += size
    kept = min(dense, resident_bytes)
    routed_share: float = config.num_experts_per_tok / config.num_experts
    return dense - kept + (experts - (resident_bytes - kept)) * routed_share
