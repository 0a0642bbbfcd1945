"""What the search has done so far, rebuilt from events."""

import math
from dataclasses import dataclass, field

from autokernel.core.dialogue import Advice
from autokernel.core.events import (
    Advised,
    Budgeted,
    Declined,
    Evaluated,
    Event,
    Generated,
    Profiled,
    Proposed,
    Replied,
    Step,
)
from autokernel.core.profile import Profile
from autokernel.search.budget import Spent
from autokernel.search.front import Candidate, Front
from autokernel.search.policy import POLICIES


@dataclass
class OpenRequest:
    """A request that has not ended, with the work already done for it."""

    request: Proposed
    replies: list[Replied] = field(default_factory=list)
    advice: Advice | None = None
    draft: Generated | None = None
    seconds: float = 0.0


class Ledger:
    def __init__(self, policy: str) -> None:
        self._new_policy = POLICIES[policy]
        self.fronts: dict[str, Front] = {}
        self.candidates: dict[int, Candidate] = {}  # the finished ones, by number
        self.requests = 0
        self.open: OpenRequest | None = None
        self.spent = Spent()
        self.out_of_dollars = False

    def apply(self, event: Event) -> None:
        match event:
            case Profiled():
                self._start_over(event.profile)
            case Budgeted():
                self.out_of_dollars = False
                for front in self.fronts.values():
                    front.reopen()
            case Proposed():
                self.requests += 1
                self.open = OpenRequest(event)
            case Evaluated() if event.number in self.candidates:
                self._record(event)
            case Step():
                self._advance(event)

    def unverified(self) -> list[Candidate]:
        """Candidates that were correct on other hardware and have not been evaluated on this one."""
        return [c for front in self.fronts.values() for c in front.candidates if c.evaluation is None]

    def best_ms(self, front: Front) -> float:
        """The time to beat: the hotspot's best kernel or else eager, or its parts if they are faster."""
        return min(front.best.candidate_ms if front.best else front.hotspot.eager_ms, self._parts_ms(front))

    def _parts_ms(self, front: Front) -> float:
        parts = front.hotspot.parts
        if not parts or any(part not in self.fronts for part in parts):
            return math.inf
        return sum(self.best_ms(self.fronts[part]) for part in parts)

    def _advance(self, step: Step) -> None:
        assert self.open is not None and self.open.request.number == step.number
        request = self.open.request
        front = self.fronts[request.hotspot]
        self.spent.minutes += step.seconds / 60
        self.open.seconds += step.seconds
        match step:
            case Replied():
                self.spent.dollars += step.reply.dollars or 0.0
                self.open.replies.append(step)
            case Advised():
                assert request.parent is not None
                self.open.advice = self.candidates[request.parent].advice = step.advice
            case Generated():
                self.open.draft = step
            case Declined(cause="dollars"):
                self.out_of_dollars = True
                self.open = None
            case Declined():
                front.closed[request.pair] = step
                self.open = None
            case Evaluated():
                assert self.open.draft is not None
                self.candidates[step.number] = Candidate(request, self.open.draft)
                front.candidates.append(self.candidates[step.number])
                front.costs_s[request.pair].append(self.open.seconds)
                self.spent.candidates += 1
                self._record(step)
                self.open = None

    def _record(self, event: Evaluated) -> None:
        candidate = self.candidates[event.number]
        candidate.evaluation = event.evaluation
        front = self.fronts[candidate.request.hotspot]
        front.record(event, candidate.request.pair, self._parts_ms(front))

    def _start_over(self, profile: Profile) -> None:
        """Keeps the candidates, and forgets all that was measured."""
        self.fronts = {hotspot.id: Front(hotspot, self._new_policy()) for hotspot in profile.hotspots}
        for candidate in self.candidates.values():
            if candidate.evaluation and candidate.evaluation.accepted:
                candidate.evaluation = candidate.advice = None
            if front := self.fronts.get(candidate.request.hotspot):
                front.candidates.append(candidate)
        if self.open and self.open.request.hotspot not in self.fronts:
            self.open = None
