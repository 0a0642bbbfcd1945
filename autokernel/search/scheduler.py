"""Decides which hotspot gets the next candidate, and from which pair."""

import random
from collections import Counter
from collections.abc import Collection

from autokernel.core.evaluation import Backend
from autokernel.core.events import Budget, Budgeted, Event, Pair, Proposed, Task
from autokernel.core.settings import Settings
from autokernel.search.allocation import ranked
from autokernel.search.budget import used_up
from autokernel.search.front import Front, Lane
from autokernel.search.ledger import Ledger
from autokernel.search.policy import Lineage

_STARTER_TRIES = 2
_BACKEND_GREED = 4  # a back end that is 16% behind gets half as many turns


class Scheduler:
    """`apply` alone changes its state; `propose` is a function of that state and the seed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.limits = Budget()
        self.ledger = Ledger(settings)

    def apply(self, event: Event) -> None:
        if isinstance(event, Budgeted):
            self.limits = event.limits
        self.ledger.apply(event)

    def propose(self, pairs: Collection[Pair] = ("builtin", "llm")) -> Proposed | None:
        """The next request for one of `pairs`. None means wait, or with no open request, the end."""
        ledger, cap = self.ledger, self.limits.candidates
        if used_up(self.limits, ledger.spent) or (cap is not None and ledger.turns.total() >= cap):
            return None
        builtin = "builtin" in pairs
        # What is already paid for comes first, and all else builds on it.
        if request := self._given() or self._recall(only_paid=True):
            return request if builtin else None
        if self._awaits_root():
            return None
        if self._settings.llm is None:
            return (self._starter() or self._builtin_turn()) if builtin else None
        if ledger.out_of_dollars:
            return (self._starter() or self._tune()) if builtin else None
        return self._shared_turn(builtin, llm="llm" in pairs)

    def why_over(self) -> str:
        limit = used_up(self.limits, self.ledger.spent) or ("dollars" if self.ledger.out_of_dollars else None)
        return f"the --{limit} budget is used up" if limit else "no hotspot has more to try"

    def _shared_turn(self, builtin: bool, llm: bool) -> Proposed | None:
        """The top hotspot's starter, the LLM on it, the other starters, and then the two pairs in turn."""
        ledger, cap = self.ledger, self.limits.candidates
        if llm and (repair := self._repair()):
            return repair
        starter, fronts = self._starter(), ranked(ledger, "llm")
        if not fronts and not ledger.to_repair:
            return (starter or self._builtin_turn()) if builtin else None
        if not ledger.turns["llm"]:
            fronts = [front for front in ledger.fronts.values() if front in fronts]
        if starter or not ledger.turns["llm"]:
            fronts.sort(key=lambda front: front.hotspot.grain == "coarse")
        front = next(iter(fronts), None)
        minority = cap is None or 2 * (ledger.turns["builtin"] + 1) < cap
        if front and not _has_starter(front):
            if any(front.open["builtin", backend] for backend in front.grounds):
                llm = False  # it waits for the kernel to beat
            elif minority:
                return self._write(front, "builtin") if builtin else None
        others_first = ledger.turns["llm"] and (starter or ledger.last_pair == "llm")
        if (
            builtin
            and minority
            and (others_first or not llm)
            and (request := starter or self._builtin_turn())
        ):
            return request
        return self._llm_turn(front) if front and llm else None

    def _llm_turn(self, front: Front) -> Proposed:
        request = self._write(front, "llm")
        assert request.backend is not None
        policy = front.policies["llm", request.backend]
        if policy.plans and front.planning.due:
            return self._request(front, "llm", request.backend, "plan")
        if policy.evolves_guidance and self.ledger.guiding.due:
            return self._request(front, "llm", request.backend, "guide")
        return request

    def _builtin_turn(self) -> Proposed | None:
        """Until the generator has written a first draft, it is unknown whether it can."""
        if request := self._recall() or self._tune():
            return request
        for front in ranked(self.ledger, "builtin"):
            if any(not _is_unproven(front, backend) for backend in front.backends("builtin")):
                return self._write(front, "builtin")
        return None

    def _given(self) -> Proposed | None:
        front = next(iter(self.ledger.fronts.values()), None)
        if self._settings.start_from is None or front is None or front.candidates or front.closed:
            return None
        return None if self.ledger.open else self._request(front, "builtin", self._settings.backend, "given")

    def _awaits_root(self) -> bool:
        return any(work.request.task == "given" for work in self.ledger.open.values())

    def _recall(self, *, only_paid: bool = False) -> Proposed | None:
        for front in self.ledger.fronts.values():
            winner = front.recollection.winner
            if winner and front.awaits_recall and not (only_paid and winner.choices is not None):
                return self._request(front, "builtin", winner.backend, "recall")
        return None

    def _repair(self) -> Proposed | None:
        for number, candidate in self.ledger.to_repair.items():
            front, aim = self.ledger.fronts[candidate.request.hotspot], candidate.request.aim
            return self._request(front, "llm", candidate.backend, "repair", Lineage(number, aim=aim))
        return None

    def _tune(self) -> Proposed | None:
        for front in self.ledger.fronts.values():
            if tuning := front.tuning:
                return self._request(
                    front, "builtin", tuning.base.backend, "tune", Lineage(tuning.base.number)
                )
        return None

    def _starter(self) -> Proposed | None:
        """Even a tiny fine hotspot needs a kernel: each uncovered statement splits the one native call.

        On a GPU a block's first kernel, which saves launches, comes before anything's second.
        """
        waiting = [
            (front, backend)
            for front in ranked(self.ledger, "builtin")
            if not front.confirmed
            for backend in front.backends("builtin")
            if (front.hotspot.grain == "fine" or (backend != "cpp" and not _builtin_tries(front)))
            and ("builtin", backend) not in front.started
            and not front.open["builtin", backend]
            and front.tries["builtin", backend] < _STARTER_TRIES
        ]
        if not waiting:
            return None
        front, backend = min(
            waiting, key=lambda lane: (_builtin_tries(lane[0]), lane[0].hotspot.grain == "coarse")
        )
        return self._write(front, "builtin", backend)

    def _write(self, front: Front, pair: Pair, backend: Backend | None = None) -> Proposed:
        if pair == "builtin" and front.awaits_recall and (winner := front.recollection.winner):
            return self._request(front, pair, winner.backend, "recall")
        number = self.ledger.requests + 1
        draw = random.Random(f"{self._settings.seed}/{number}/policy")
        backend = backend or _choose_backend(front, pair, draw)
        policy = front.policies[pair, backend]
        lineage = policy.propose(number, draw)
        if pair == "llm" and lineage.parent is None and front.given:
            lineage = lineage._replace(parent=front.given.number)
        if pair == "llm" and policy.evolves_guidance:
            pending = Counter(work.request.aim.guidance for work in self.ledger.open.values())
            aim = lineage.aim.model_copy(update={"guidance": self.ledger.guidance.choose(pending)})
            lineage = lineage._replace(aim=aim)
        return self._request(front, pair, backend, "write", lineage)

    def _request(
        self, front: Front, pair: Pair, backend: Backend, task: Task, lineage: Lineage | None = None
    ) -> Proposed:
        number, lineage = self.ledger.requests + 1, lineage or Lineage()
        return Proposed(
            number=number,
            hotspot=front.hotspot.id,
            pair=pair,
            backend=backend,
            task=task,
            seed=random.Random(f"{self._settings.seed}/{number}").getrandbits(32),
            **lineage._asdict(),
        )


def _builtin_tries(front: Front) -> int:
    return sum(front.tries["builtin", backend] + front.open["builtin", backend] for backend in front.grounds)


def _has_starter(front: Front) -> bool:
    return bool(front.why_done("builtin")) or any(
        front.tries["builtin", backend] for backend in front.grounds
    )


def _is_unproven(front: Front, backend: Backend) -> bool:
    lane: Lane = "builtin", backend
    return bool(front.open[lane]) and not front.tries[lane] and front.grounds[backend].knobs is None


def _choose_backend(front: Front, pair: Pair, draw: random.Random) -> Backend:
    """One that has had no turn, or else the faster the likelier. The user's own kernel keeps its language."""
    backends = front.backends(pair)
    if pair == "llm" and front.given and front.given.backend in backends:
        return front.given.backend
    if pair == "builtin":
        backends = [backend for backend in backends if not _is_unproven(front, backend)]
        if fresh := [b for b in backends if not front.tries[pair, b] + front.open[pair, b]]:
            return fresh[0]
    bests = [front.policies[pair, backend].archive.best for backend in backends]
    speeds = [best.fitness if best else 0.0 for best in bests]
    if pair == "llm" and any(bests) and not any(front.tries[pair, b] + front.open[pair, b] for b in backends):
        return max(zip(speeds, map(bool, bests), backends, strict=True))[2]
    weights = [max(0.1, (speed / max(speeds)) ** _BACKEND_GREED) if any(speeds) else 1.0 for speed in speeds]
    return draw.choices(backends, weights)[0]
