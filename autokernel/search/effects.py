"""What each value of a knob does to the speed, learned at one hotspot and lent to the others.

An effect is the logarithm of a ratio of speeds, so it has no unit. The effects of different knobs add up.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autokernel.core.knob import Knob
from autokernel.search.candidate import Candidate

_PER_RANK = -0.01  # the generator lists values in order of promise
_PRIOR_VARIANCE = 0.05**2
_NOISE_VARIANCE = 0.03**2  # of two timings, and of knobs that interact
_LARGEST = 0.3  # one disaster must not drown what else was learned


class Belief(NamedTuple):
    mean: float
    variance: float


class SharedEffects:
    """Sums over the hotspots of one back end, by kind of knob and value."""

    def __init__(self) -> None:
        self.sums: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.counts: Counter[tuple[str, str]] = Counter()


class Effects:
    def __init__(self, shared: SharedEffects) -> None:
        self._shared = shared
        self._learned: dict[tuple[str, str], Belief] = {}  # beyond what the value's rank says

    def learn(self, candidate: Candidate, knobs: Sequence[Knob]) -> None:
        """One step of a Kalman filter, on the values in which a candidate differs from its base."""
        base, after = candidate.base, candidate.draft.choices
        before = base and base.draft.choices
        gain = -_LARGEST if candidate.rejected else candidate.gain
        if gain is None or not before or not after:
            return
        terms = [
            (sign, knob, value, self._own(knob, value))
            for knob in knobs
            if before.get(knob.name) != after.get(knob.name)
            for sign, value in ((1, after.get(knob.name)), (-1, before.get(knob.name)))
            if value in knob.values
        ]
        predicted = sum(sign * (_by_rank(knob, value) + own.mean) for sign, knob, value, own in terms)
        surprise = max(-_LARGEST, min(_LARGEST, gain)) - predicted
        total = _NOISE_VARIANCE + sum(own.variance for *_, own in terms)
        for sign, knob, value, own in terms:
            weight = own.variance / total
            self._shared.sums[knob.kind, value] += sign * weight * surprise
            self._shared.counts[knob.kind, value] += (knob.name, value) not in self._learned
            self._learned[knob.name, value] = Belief(
                own.mean + sign * weight * surprise, own.variance * (1 - weight)
            )

    def prior(self, knob: Knob, value: str) -> float:
        """The effect to expect before it is measured here."""
        return _by_rank(knob, value) + self._lent(knob, value)

    def belief(self, knob: Knob, value: str) -> Belief:
        own = self._own(knob, value)
        lent = self._lent(knob, value) * own.variance / _PRIOR_VARIANCE
        return Belief(_by_rank(knob, value) + own.mean + lent, own.variance)

    def promise(self, knob: Knob, value: str | None) -> float:
        """The gain from the best change of one knob away from `value`, seen with some hope."""
        now = value if value in knob.values else knob.values[0]
        changes = (self.belief(knob, other) for other in knob.values if other != now)
        hoped = max((belief.mean + math.sqrt(belief.variance) for belief in changes), default=-_LARGEST)
        return max(-_LARGEST, hoped - self.belief(knob, now).mean)

    def _own(self, knob: Knob, value: str) -> Belief:
        return self._learned.get((knob.name, value)) or Belief(0.0, _PRIOR_VARIANCE)

    def _lent(self, knob: Knob, value: str) -> float:
        key, own = (knob.kind, value), self._learned.get((knob.name, value))
        others = self._shared.counts[key] - (own is not None)
        return (self._shared.sums.get(key, 0.0) - (own.mean if own else 0.0)) / (others + 1)


def _by_rank(knob: Knob, value: str) -> float:
    return _PER_RANK * knob.values.index(value)
