"""The search at one hotspot: what was tried, the best of it, and whether more is worth trying."""

from collections import Counter
from dataclasses import dataclass, field

from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Evaluation
from autokernel.core.events import Declined, Evaluated, Generated, Pair, Proposed
from autokernel.core.measurement import Timing
from autokernel.core.profile import Hotspot
from autokernel.search.archive import Archive
from autokernel.search.policy import Policy

ROOFLINE = 0.9  # of the floor's speed
PLATEAU: dict[Pair, int] = {"builtin": 8, "llm": 5}  # tries without improvement
_IMPROVEMENT = 1.02  # less is within the noise of a timing


@dataclass
class Candidate:
    request: Proposed
    draft: Generated
    evaluation: Evaluation | None = None  # None until it has been evaluated on this hardware
    advice: Advice | None = None


@dataclass
class Front:
    hotspot: Hotspot
    policy: Policy
    archive: Archive = field(default_factory=Archive)
    candidates: list[Candidate] = field(default_factory=list)  # the finished ones, oldest first
    stale: Counter[Pair] = field(default_factory=Counter)  # tries since the last improvement
    closed: dict[Pair, Declined] = field(default_factory=dict)
    costs_s: dict[Pair, list[float]] = field(default_factory=lambda: {"builtin": [], "llm": []})

    @property
    def best(self) -> Timing | None:
        return next((elite.evaluation.timing for elite in self.archive.elites), None)

    @property
    def correct(self) -> int:
        return sum(bool(c.evaluation and c.evaluation.accepted) for c in self.candidates)

    def tries(self, pair: Pair) -> int:
        return sum(candidate.request.pair == pair for candidate in self.candidates)

    def record(self, event: Evaluated, pair: Pair, bar_ms: float) -> None:
        """A timed candidate improves only if it also beats `bar_ms`; an untimed one, in a new cell."""
        before, timing = self.best, event.evaluation.timing
        improved = self.archive.offer(event.number, event.evaluation)
        self.policy.apply(event)
        if timing:
            faster = before is None or timing.speedup > before.speedup * _IMPROVEMENT
            improved = faster and timing.candidate_ms < bar_ms
        self.stale[pair] = 0 if improved else self.stale[pair] + 1

    def reopen(self) -> None:
        self.stale.clear()
        self.closed = {pair: event for pair, event in self.closed.items() if event.cause == "unsupported"}

    def why_done(self, pair: Pair) -> str | None:
        """Why this pair gets no more turns here, or None."""
        # A kernel well under its floor shows that the floor is wrong, not that nothing is left.
        if self.best and ROOFLINE <= self.hotspot.floor_ms / self.best.candidate_ms <= 1 / ROOFLINE:
            return "at the roofline"
        if pair in self.closed:
            return self.closed[pair].reason
        if self.stale[pair] >= PLATEAU[pair]:
            return f"no improvement in {self.stale[pair]} tries"
        return None
