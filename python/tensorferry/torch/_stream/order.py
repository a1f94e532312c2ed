"""Learning the order in which a model uses its weights."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .weights import Part, Weight

_MISTAKE, _TOO_DOUBTFUL, _MOST_DOUBT = 2, 3, 8


class Step(NamedTuple):
    part: Part
    is_backward: bool


class Order:
    """Expects what followed the last two steps before. A pass's end leads to the next one's start.

    Until it has seen that, it guesses: the module's own order, and in backward the reverse of use.
    """

    def __init__(self, weights: Sequence[Weight], pieces: Callable[[Weight], list[Part]]) -> None:
        self._pieces = pieces
        self._next_defined = dict(zip(weights, [*weights[1:], *weights[:1]], strict=True))
        self._used_before: dict[Weight, Weight] = {}
        self._after_two: dict[tuple[Step | None, Step], Step] = {}
        self._after_one: dict[Step, Step] = {}
        self._doubts: Counter[Part] = Counter()
        self._recent: tuple[Step | None, Step | None] = None, None
        self._expected: deque[Step] = deque()
        self._last_expected: tuple[Step | None, Step | None] = None, None
        self.may_guess = True

    def note(self, step: Step) -> bool:
        """Whether it was expected. If not, nothing is any more."""
        before, last = self._recent
        if last is not None:
            foreseen = self._after(before, last)
            if foreseen == step:
                self._doubts[step.part] = max(self._doubts[step.part] - 1, 0)
            elif foreseen:
                self.doubt(foreseen.part)
            self._after_two[before, last] = self._after_one[last] = step
            if not step.is_backward and last.part.weight is not step.part.weight:
                self._used_before[step.part.weight] = last.part.weight
        self._recent = last, step
        if self._expected and self._expected[0] == step:
            self._expected.popleft()
            return True
        self.start_again()
        return False

    def start_again(self) -> None:
        self._expected.clear()
        self._last_expected = self._recent

    def doubt(self, part: Part) -> None:
        self._doubts[part] = min(self._doubts[part] + _MISTAKE, _MOST_DOUBT)

    def is_doubtful(self, part: Part) -> bool:
        """Whether it often fails to come when expected, as when the data chooses it."""
        return self._doubts[part] >= _TOO_DOUBTFUL

    def extend(self, prepare: Callable[[Part], bool]) -> None:
        """Expect more steps, up to a whole pass, while `prepare` accepts their parts."""
        most = max(len(self._after_two), 2 * len(self._next_defined)) + 8
        while len(self._expected) < most:
            before, last = self._last_expected
            step = last and self._after(before, last)
            if not step or not prepare(step.part):
                return
            self._expected.append(step)
            self._last_expected = last, step

    def _after(self, before: Step | None, last: Step) -> Step | None:
        return self._after_two.get((before, last)) or self._after_one.get(last) or self._guess(last)

    def _guess(self, last: Step) -> Step | None:
        part, weight = last.part, last.part.weight
        pieces = self._pieces(weight)
        if part in pieces[:-1]:
            return Step(pieces[pieces.index(part) + 1], last.is_backward)
        following = (self._used_before if last.is_backward else self._next_defined).get(weight)
        if following is None or not self.may_guess:
            return None
        return Step(self._pieces(following)[0], last.is_backward)
