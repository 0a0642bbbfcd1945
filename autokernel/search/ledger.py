"""What the search has done so far, rebuilt from events."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from autokernel.core import events
from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Backend, Evaluation
from autokernel.core.events import Asked, Event, Generated, Pair, Proposed, Replied, Step
from autokernel.core.measurement import Counters
from autokernel.core.profile import Profile
from autokernel.core.settings import Settings
from autokernel.search.budget import Spent
from autokernel.search.candidate import Candidate
from autokernel.search.costs import Costs
from autokernel.search.effects import SharedEffects
from autokernel.search.front import Front
from autokernel.search.guidance import Cadence, GuidancePool

REPAIRS = 2  # of one rejected candidate
GUIDANCE_WAIT = 8  # LLM candidates between two rewrites of the guidance


@dataclass
class OpenRequest:
    """A request that has not ended, with the work already done for it."""

    request: Proposed
    backend: Backend
    replies: list[Replied] = field(default_factory=list)  # all of them, oldest first
    used_replies: int = 0  # how many of them belong to steps that are logged
    asked: list[Asked] = field(default_factory=list)  # the calls that have not ended
    advice: Advice | None = None
    draft: Generated | None = None
    seconds: float = 0.0
    dollars: float = 0.0


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.fronts: dict[str, Front] = {}
        self.candidates: dict[int, Candidate] = {}  # the finished ones, by number
        self.requests = 0
        self.open: dict[int, OpenRequest] = {}
        self.spent = Spent()
        self.out_of_dollars = False
        self.counters: dict[tuple[str, str], Counters] = {}  # by hotspot and source
        self.recalled = False  # whether the library was consulted on this hardware
        self.turns: Counter[Pair] = Counter()  # candidates, finished or open
        self.last_pair: Pair | None = None
        self.costs: defaultdict[Pair, Costs] = defaultdict(Costs)
        self.to_repair: dict[int, Candidate] = {}
        self.guidance = GuidancePool()
        self.guiding = Cadence(wait=GUIDANCE_WAIT)

    @property
    def reserved_dollars(self) -> float:
        return sum(asked.most_dollars for work in self.open.values() for asked in work.asked)

    def apply(self, event: Event) -> None:
        match event:
            case Proposed():
                self._open(event)
            case events.Evaluated() if event.number in self.candidates:
                self._record(self.candidates[event.number], event.evaluation, again=True)
            case Step():
                self._advance(event)
            case events.Profiled():
                self._start_over(event.profile)
            case events.Budgeted():
                self.out_of_dollars = False
                for front in self.fronts.values():
                    front.reopen()
            case events.Probed():
                self.spent.dollars += event.dollars
            case events.Counted():
                self.counters[event.hotspot, event.source] = event.counters
                for ground in self.fronts[event.hotspot].grounds.values():
                    ground.counters[event.source] = event.counters
            case events.Recalled():
                self.recalled = True
                for hotspot, recollection in event.hotspots.items():
                    self.fronts[hotspot].recollection = recollection
                    self.fronts[hotspot].awaits_recall = recollection.winner is not None

    def unverified(self) -> list[Candidate]:
        """Candidates that were not rejected on other hardware and have not been evaluated on this one."""
        return [c for front in self.fronts.values() for c in front.candidates if c.evaluation is None]

    def best_ms(self, front: Front) -> float:
        """The time to beat: the least of the hotspot's best kernel, eager, and its parts."""
        return min(front.fastest_ms, self.parts_ms(front))

    def parts_ms(self, front: Front) -> float:
        parts = front.hotspot.parts
        if not parts or any(part not in self.fronts for part in parts):
            return math.inf
        return sum(self.best_ms(self.fronts[part]) for part in parts)

    def _open(self, request: Proposed) -> None:
        self.requests += 1
        work = self.open[request.number] = OpenRequest(request, request.backend or self._settings.backend)
        self.fronts[request.hotspot].opened(request, work.backend)
        if request.gives_candidate:
            self.turns[request.pair] += 1
            self.last_pair = request.pair
            self.to_repair.pop(request.parent or 0, None)
        elif request.task == "guide":
            self.guiding.unseen = 0

    def _advance(self, step: Step) -> None:
        work = self.open[step.number]
        request, front = work.request, self.fronts[work.request.hotspot]
        self.spent.minutes += step.seconds / 60
        work.seconds += step.seconds if step.work_s is None else step.work_s
        match step:
            case Generated():
                work.draft = step
                front.drafted(step, work.backend)
            case events.Evaluated():
                self._finish(work, front, step.evaluation)
            case events.Advised():
                assert request.parent is not None
                work.advice, work.used_replies = step.advice, len(work.replies)
                self.candidates[request.parent].advice = step.advice
            case Asked():
                work.asked.append(step)
            case Replied():
                work.replies.append(step)
                self._pay(work, step.prompt, step.reply.dollars or 0.0)
            case events.Unanswered():
                self._pay(work, step.prompt, step.dollars)
            case events.Revised():
                self._close(work)
                front.planning.answered(
                    useful=front.policies["llm", work.backend].revise(step.number, step.edits)
                )
            case events.Guided():
                self._close(work)
                self.guiding.answered(useful=self.guidance.add(step.guidance))
            case events.Declined():
                self._close(work)
                self.turns[request.pair] -= request.gives_candidate
                if step.cause != "dollars":
                    front.declined(request, work.backend, step)
                elif request.gives_candidate:
                    self.out_of_dollars = True

    def _pay(self, work: OpenRequest, prompt: str, dollars: float) -> None:
        self.spent.dollars += dollars
        work.dollars += dollars
        if asked := next((asked for asked in work.asked if asked.prompt == prompt), None):
            work.asked.remove(asked)

    def _close(self, work: OpenRequest) -> None:
        del self.open[work.request.number]
        self.fronts[work.request.hotspot].ended(work.request, work.backend)

    def _finish(self, work: OpenRequest, front: Front, evaluation: Evaluation) -> None:
        assert work.draft is not None
        request, backend = work.request, work.backend
        self._close(work)
        if request.task == "given" and evaluation.evidence and evaluation.evidence.backend in front.grounds:
            backend = evaluation.evidence.backend
        candidate = self.candidates[request.number] = Candidate(request, work.draft, backend)
        if work.advice and request.pair == "llm":
            candidate.asked_for = work.advice.remedy
        if request.parent is not None:
            candidate.descend_from(self.candidates[request.parent])
        front.add(candidate)
        for costs in (front.costs, self.costs):
            costs[request.pair].add(work.seconds, work.dollars)
        self.spent.candidates += 1
        self._record(candidate, evaluation)
        if request.pair == "llm":
            self.guidance.record(candidate)
            self.guiding.unseen += 1

    def _record(self, candidate: Candidate, evaluation: Evaluation, *, again: bool = False) -> None:
        candidate.evaluation, request = evaluation, candidate.request
        front = self.fronts[request.hotspot]
        front.record(candidate, self.parts_ms(front), again=again)
        mendable = request.pair == "llm" or request.task == "given"
        if not (mendable and candidate.rejected and candidate.failures < REPAIRS):
            return
        # A base is rejected only after a change of hardware. The fault is then its own to repair.
        if candidate.base is None or not candidate.base.rejected:
            self.to_repair[request.number] = candidate

    def _start_over(self, profile: Profile) -> None:
        """Keeps the candidates, and forgets all that was measured."""
        shared = {backend: SharedEffects() for backend in self._settings.backends}
        self.fronts = {h.id: Front(h, profile.ceilings, self._settings, shared) for h in profile.hotspots}
        self.counters, self.recalled = {}, False
        for candidate in self.candidates.values():
            if not candidate.rejected:
                candidate.evaluation = candidate.advice = None
            if front := self.fronts.get(candidate.request.hotspot):
                front.carry_over(candidate)
        self.to_repair = {n: c for n, c in self.to_repair.items() if c.request.hotspot in self.fronts}
        for number, work in list(self.open.items()):
            request = work.request
            if request.hotspot in self.fronts:
                self.fronts[request.hotspot].opened(request, work.backend)
            else:
                del self.open[number]
                self.turns[request.pair] -= request.gives_candidate
                self.spent.dollars += sum(asked.most_dollars for asked in work.asked)
