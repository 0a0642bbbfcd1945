"""Guidance for the LLM coder, which evolves with the kernels and is scored by what it produced."""

import math
from collections import Counter
from dataclasses import dataclass

from autokernel.search.candidate import Candidate

_EXPLORATION = 0.3


@dataclass
class Guidance:
    text: str | None  # None: the prompt as it is
    uses: int = 0
    rewards: float = 0.0

    @property
    def score(self) -> float:
        """The mean, since a best-ever score would reward luck and heavy use."""
        return (self.rewards + 0.3) / (self.uses + 1)


class GuidancePool:
    def __init__(self) -> None:
        self.entries = [Guidance(None)]

    def add(self, text: str | None) -> bool:
        new = all(entry.text != text for entry in self.entries)
        if new:
            self.entries.append(Guidance(text))
        return new

    def record(self, candidate: Candidate) -> None:
        if (position := candidate.request.aim.guidance) is not None:
            self.entries[position].uses += 1
            self.entries[position].rewards += candidate.reward

    def choose(self, pending: Counter[int | None]) -> int:
        """The highest upper confidence bound, so a new entry is tried at once."""
        spread = math.log(2 + sum(entry.uses for entry in self.entries))

        def bound(position: int) -> float:
            entry = self.entries[position]
            uses = entry.uses + pending[position]
            return entry.score + _EXPLORATION * math.sqrt(spread / uses) if uses else math.inf

        return max(range(len(self.entries)), key=bound)


@dataclass
class Cadence:
    """Spaces out the planner's calls. One that gives nothing doubles the wait."""

    wait: int  # results between two calls
    unseen: int = 0
    backoff: int = 1

    @property
    def due(self) -> bool:
        return self.unseen >= self.wait * self.backoff

    def answered(self, *, useful: bool) -> None:
        self.backoff = 1 if useful else 2 * self.backoff
