"""The share of a model that stays in memory.

A model is read in a cycle, so the part that was used longest ago is the one needed next. The share
is therefore fixed, and a part gives way only to one that is clearly used more.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from .weights import Part

# Counts are halved when one gets here, so that old habits fade.
_MOST_USES = 128


class Resident:
    def __init__(self, budget: int, dense_bytes: int, allocate: Callable[[int], Tensor]) -> None:
        """`dense_bytes` are expected in each pass."""
        self.budget, self._dense_bytes, self._allocate = budget, dense_bytes, allocate
        self.values: dict[Part, Tensor] = {}
        self.pinned: set[Part] = set()  # These give way only to the buffers.
        self.nbytes = 0
        self._uses: dict[Part, float] = {}
        self._offered: set[Part] = set()
        self._credit = 0.0
        self._least_to_displace = 0.0  # No more than the truth.
        self._has_routed = False

    def pin(self, part: Part, values: Tensor) -> None:
        self._add(part, values)
        self.pinned.add(part)

    def count_use(self, part: Part) -> None:
        uses = self._uses[part] = self._uses.get(part, 0) + 1
        if uses >= _MOST_USES:
            self._uses = {each: count / 2 for each, count in self._uses.items()}
            self._least_to_displace = 0

    def offer(self, part: Part, values: Tensor) -> bool:
        """Keep a copy of a part that has just been used, if it deserves the room."""
        if part.nbytes > self.budget or not (part.is_routed or self._has_turn(part)):
            return False
        victims = self._victims_for(part)
        if victims is None:
            return False
        # Memory on another device than the values may still be being copied from.
        idle = (each for each in victims if not each.weight.unfinished_stage())
        alike = (self.values[each] for each in idle if each.nbytes == part.nbytes)
        memory = next((each for each in alike if each.device == values.device), None)
        for victim in victims:
            self.drop(victim)
        memory = self._allocate(part.nbytes) if memory is None else memory
        self._add(part, memory.copy_(values))
        return True

    def _has_turn(self, part: Part) -> bool:
        """The first pass keeps parts at even steps, so the drive has work while they are used."""
        if part in self._offered:
            return True
        self._offered.add(part)
        self._credit += part.nbytes * self.budget / max(self._dense_bytes, self.budget)
        if self._credit < part.nbytes / 2:
            return False
        self._credit -= part.nbytes
        return True

    def _victims_for(self, part: Part) -> list[Part] | None:
        lacking = self.nbytes + part.nbytes - self.budget
        if lacking <= 0:
            return []
        uses = self._uses.get(part, 0)
        outranks_routed = self._has_routed and not part.is_routed
        if uses <= self._least_to_displace and not outranks_routed:
            return None
        prices = {each: self._price(each) for each in self.values}
        self._least_to_displace = min(prices.values())
        self._has_routed = any(each.is_routed for each in prices)
        cheaper = [
            each
            for each, price in prices.items()
            if price < uses or (outranks_routed and each.is_routed and self._uses[each] <= uses)
        ]
        victims = []
        for each in sorted(cheaper, key=prices.__getitem__):
            victims.append(each)
            lacking -= each.nbytes
            if lacking <= 0:
                return victims
        return None

    def _price(self, part: Part) -> float:
        """The uses that another must exceed. Within a pass, equals differ by one."""
        return math.inf if part in self.pinned else 1.25 * self._uses.get(part, 0) + 1

    def _add(self, part: Part, values: Tensor) -> None:
        self.values[part] = values
        self.nbytes += part.nbytes
        self._uses.setdefault(part, 0)
        self._has_routed |= part.is_routed
        self._least_to_displace = min(self._least_to_displace, self._price(part))

    def drop(self, part: Part) -> None:
        self.pinned.discard(part)
        if self.values.pop(part, None) is not None:
            self.nbytes -= part.nbytes

    def set_budget(self, budget: int) -> None:
        self.budget = max(budget, 0)
        self.nbytes = sum(part.nbytes for part in self.values)  # Ctrl-C may have left it wrong.
        for part in sorted(self.values, key=self._price):
            if self.nbytes > self.budget:
                self.drop(part)
