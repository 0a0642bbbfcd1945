"""The search at one hotspot: what was tried, the best of it, and whether more is worth trying."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from autokernel.core.evaluation import Backend
from autokernel.core.events import Declined, Generated, Pair, Proposed
from autokernel.core.measurement import Timing
from autokernel.core.plan import Recollection
from autokernel.core.profile import Ceilings, Hotspot
from autokernel.core.settings import EXTERNAL, Settings
from autokernel.search.archive import Archive
from autokernel.search.candidate import IMPROVEMENT, Candidate
from autokernel.search.costs import Costs
from autokernel.search.effects import Effects, SharedEffects
from autokernel.search.guidance import Cadence
from autokernel.search.policies import POLICIES
from autokernel.search.policy import Ground, Policy
from autokernel.search.tuning import Tuning

ROOFLINE = 0.9  # of the floor's speed
PLATEAU: dict[Pair, int] = {"builtin": 8, "llm": 5}  # tries without improvement
_CONFIRMED = 0.85  # of a remembered speedup
_TRIES_AFTER_RECALL = 2  # at least, for each pair

Lane = tuple[Pair, Backend]


class Front:
    def __init__(
        self,
        hotspot: Hotspot,
        ceilings: Ceilings,
        settings: Settings,
        shared: Mapping[Backend, SharedEffects],
    ) -> None:
        self.hotspot = hotspot
        self.pairs: tuple[Pair, ...] = ("builtin", "llm") if settings.llm else ("builtin",)
        self.grounds = {name: Ground(hotspot, ceilings, Effects(shared[name])) for name in settings.backends}
        self.policies: dict[Lane, Policy] = {
            (pair, backend): POLICIES[settings.search](ground, pair)
            for pair in self.pairs
            for backend, ground in self.grounds.items()
        }
        self.archive = Archive()
        self.candidates: list[Candidate] = []  # the finished ones, oldest first
        self.by_source: dict[str, Candidate] = {}  # the first with each digest
        self.correct = 0
        self.tries: Counter[Lane] = Counter()  # finished
        self.started: set[Lane] = set()  # those with a candidate that was not rejected
        self.open: Counter[Lane] = Counter()
        self.stale: Counter[Pair] = Counter()  # tries since the last improvement
        self.closed: dict[Lane, Declined] = {}
        self.costs: defaultdict[Pair, Costs] = defaultdict(Costs)
        self.tunings: dict[int, Tuning] = {}  # by the number of the candidate
        self.planning = Cadence(wait=3 if settings.llm == EXTERNAL else 1)
        self.recollection = Recollection()
        self.awaits_recall = False
        self.confirmed = False  # whether a remembered winner is as fast as it was
        self.given: Candidate | None = None
        self._from_given = bool(settings.llm) and settings.start_from is not None
        self._teaches = True

    @property
    def best(self) -> Timing | None:
        return self.archive.best.timing if self.archive.best else None

    @property
    def fastest_ms(self) -> float:
        """Of its best kernel, or of eager if that is faster."""
        best = self.best
        return min(best.candidate_ms, best.reference_ms) if best else self.hotspot.eager_ms

    @property
    def tuning(self) -> Tuning | None:
        """The fastest candidate whose constants still deserve trials."""
        wanting = (tuning for tuning in self.tunings.values() if tuning.wants_more(self.archive.best))
        return max(wanting, key=lambda tuning: tuning.fitness, default=None)

    def backends(self, pair: Pair) -> list[Backend]:
        """Those in which the pair may still write."""
        return [backend for backend in self.grounds if (pair, backend) not in self.closed]

    def opened(self, request: Proposed, backend: Backend) -> None:
        if request.task == "plan":
            self.planning.unseen = 0
        if not request.gives_candidate:
            return
        self.open[request.pair, backend] += 1
        self.grounds[backend].open[request.number] = request
        if request.task == "write":
            self.policies[request.pair, backend].opened(request)
        elif request.task == "recall":
            self.awaits_recall = False
        elif request.task == "tune" and request.parent in self.tunings:
            self.tunings[request.parent].asked += 1

    def ended(self, request: Proposed, backend: Backend) -> None:
        if self.grounds[backend].open.pop(request.number, None):
            self.open[request.pair, backend] -= 1

    def drafted(self, draft: Generated, backend: Backend) -> None:
        ground = self.grounds[backend]
        if draft.knobs is not None:
            ground.knobs, ground.moves = draft.knobs, draft.moves
        elif ground.moves is None:  # an LLM's draft lacks the generator's moves
            ground.moves = draft.moves

    def declined(self, request: Proposed, backend: Backend, event: Declined) -> None:
        if request.task == "tune":
            if request.parent in self.tunings:
                self.tunings[request.parent].exhausted = True
        elif request.task != "recall" and request.gives_candidate:
            self.closed[request.pair, backend] = event

    def add(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        self.by_source.setdefault(candidate.draft.source, candidate)
        if candidate.request.task == "given":
            self.given = candidate
        elif candidate.request.task != "tune":
            self.tries[candidate.request.pair, candidate.backend] += 1

    def carry_over(self, candidate: Candidate) -> None:
        """From other hardware. What it set out to do still has its place in a policy's plans."""
        self.add(candidate)
        if candidate.request.task == "write":
            self.policies[candidate.request.pair, candidate.backend].opened(candidate.request)

    def record(self, candidate: Candidate, bar_ms: float, *, again: bool) -> None:
        """A timed candidate improves only if it also beats `bar_ms`; an untimed one, in a new cell."""
        request, before, timing = candidate.request, self.best, candidate.timing
        self.correct += candidate.accepted
        improved = self.archive.offer(candidate) and before is None
        if timing:
            faster = before is None or timing.standing > before.standing * IMPROVEMENT
            improved = faster and timing.candidate_ms < bar_ms
        if improved:
            self.stale[request.pair] = 0
        elif request.task == "write" and not again:  # repairs and tuning have budgets of their own
            self.stale[request.pair] += 1
        if not candidate.rejected and request.task not in ("given", "tune"):
            self.started.add((request.pair, candidate.backend))
        if self._teaches:
            self._teach(candidate)
        draft = candidate.draft
        if draft.tunables and request.task != "tune" and self.by_source[draft.source] is candidate:
            self.tunings[candidate.number] = Tuning(candidate, candidate.fitness)
        elif request.task == "tune" and (tuning := self.tunings.get(request.parent or 0)):
            tuning.fitness = max(tuning.fitness, candidate.fitness)
        if request.task == "recall":
            self._confirm(candidate)

    def only_watch(self) -> None:
        """For a reader that proposes nothing. Teaching is much of a replay, and only a tree shows it."""
        self._teaches = any(policy.outline() for policy in self.policies.values())

    def reopen(self) -> None:
        self.stale.clear()
        self.closed = {lane: event for lane, event in self.closed.items() if event.cause == "unsupported"}

    def why_done(self, pair: Pair) -> str | None:
        """Why this pair gets no more turns here, or None."""
        if pair == "builtin" and self._from_given:
            return "the search builds on the given kernel"
        # A kernel well under its floor shows that the floor is wrong. An LLM may get under a rough one.
        reached = self.hotspot.floor_ms / self.best.candidate_ms if self.best else 0
        if pair == "builtin" and ROOFLINE <= reached <= 1 / ROOFLINE:
            return "at the roofline"
        if not self.backends(pair):
            return "; ".join(dict.fromkeys(self.closed[pair, backend].reason for backend in self.grounds))
        if self.stale[pair] >= PLATEAU[pair] * len(self.backends(pair)):
            return f"no improvement in {self.stale[pair]} tries"
        return None

    def _teach(self, candidate: Candidate) -> None:
        """The built-in coder can vary only what the generator wrote. An LLM can build on anything."""
        request, ground = candidate.request, self.grounds[candidate.backend]
        generated = request.pair == "builtin" and request.task == "write"
        if generated or candidate.draft.choices is not None:
            ground.effects.learn(candidate, ground.knobs or ())
            self.policies["builtin", candidate.backend].record(candidate)
        if "llm" in self.pairs:
            self.policies["llm", candidate.backend].record(candidate)
            self.planning.unseen += request.pair == "llm" and request.task == "write"

    def _confirm(self, candidate: Candidate) -> None:
        """The tries that failed to beat a remembered winner still count."""
        winner = self.recollection.winner
        if winner and winner.source and (candidate.speedup or 0) >= _CONFIRMED * winner.speedup:
            self.confirmed = True
            for pair in self.pairs:
                most = PLATEAU[pair] * len(self.backends(pair)) - _TRIES_AFTER_RECALL
                self.stale[pair] = max(0, min(self.recollection.stale.get(pair, 0), most))
