"""Decides which hotspot gets the next candidate, and from which pair."""

import random
import statistics

from autokernel.core.events import Budget, Budgeted, Event, Pair, Proposed
from autokernel.core.settings import Settings
from autokernel.search.budget import used_up
from autokernel.search.front import Front
from autokernel.search.ledger import Ledger

REPAIRS = 2
_STARTER_TRIES = 2
_STALE_DISCOUNT = 0.7
_COARSE_DISCOUNT = 0.5


class Scheduler:
    """`apply` alone changes its state; `propose` is a function of that state and the seed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.limits = Budget()
        self.ledger = Ledger(settings.search)

    def apply(self, event: Event) -> None:
        if isinstance(event, Budgeted):
            self.limits = event.limits
        self.ledger.apply(event)

    def propose(self) -> Proposed | None:
        """The next request, or None when the search is over."""
        if used_up(self.limits, self.ledger.spent):
            return None
        if self._settings.llm is None:
            return self._starter() or self._most_promising("builtin")
        if self.ledger.out_of_dollars:
            return self._starter()
        return self._repair() or self._shared_turn()

    def why_over(self) -> str:
        limit = used_up(self.limits, self.ledger.spent) or ("dollars" if self.ledger.out_of_dollars else None)
        return f"the --{limit} budget is used up" if limit else "no hotspot has more to try"

    def _shared_turn(self) -> Proposed | None:
        """The top hotspot's starter, the LLM on it, the other starters, and then the two pairs in turn."""
        authors = [candidate.request.pair for candidate in self.ledger.candidates.values()]
        starter, ranked = self._starter(), self._ranked("llm")
        builtin = starter or self._most_promising("builtin")
        if not ranked:
            return builtin
        if starter:
            ranked.sort(key=lambda front: front.hotspot.grain == "coarse")
        front = ranked[0]
        if "llm" not in authors:
            profiled = (f for f in self.ledger.fronts.values() if not f.why_done("llm"))
            front = min(profiled, key=lambda f: f.hotspot.grain == "coarse")
        cap = self.limits.candidates
        if cap is not None and 2 * (authors.count("builtin") + 1) >= cap:
            return self._request(front, "llm")  # the built-in coder stays a minority
        if builtin and "llm" in authors and (starter or authors[-1] == "llm"):
            return builtin
        started = front.tries("builtin") or front.why_done("builtin")
        return self._request(front, "llm" if started else "builtin")

    def _repair(self) -> Proposed | None:
        candidates = self.ledger.candidates
        last = candidate = candidates.get(self.ledger.requests)
        if last is None or last.request.pair != "llm" or last.request.hotspot not in self.ledger.fronts:
            return None
        failures = 0
        while candidate and candidate.evaluation and not candidate.evaluation.accepted:
            failures += 1
            candidate = candidates.get(candidate.request.parent or 0)
        if not 0 < failures <= REPAIRS:
            return None
        request = self._request(self.ledger.fronts[last.request.hotspot], "llm")
        return request.model_copy(update={"parent": last.request.number, "inspirations": ()})

    def _starter(self) -> Proposed | None:
        """Even a tiny fine hotspot needs a kernel: each uncovered statement splits the one native call."""
        waiting = [
            front
            for front in self._ranked("builtin")
            if front.hotspot.grain == "fine" and not front.correct and front.tries("builtin") < _STARTER_TRIES
        ]
        if not waiting:
            return None
        return self._request(min(waiting, key=lambda front: front.tries("builtin")), "builtin")

    def _most_promising(self, pair: Pair) -> Proposed | None:
        return next((self._request(front, pair) for front in self._ranked(pair)), None)

    def _ranked(self, pair: Pair) -> list[Front]:
        """The fronts that are open to a pair, by the whole model's expected gain per second of trying."""
        fronts = self.ledger.fronts.values()
        typical_s = statistics.median_low([cost for f in fronts for cost in f.costs_s[pair]] or [0.0])

        def promise(front: Front) -> float:
            hotspot = front.hotspot
            gain_ms = hotspot.calls * max(0.0, self.ledger.best_ms(front) - hotspot.floor_ms)
            gain_ms *= _STALE_DISCOUNT ** front.stale[pair]
            if hotspot.grain == "coarse":
                gain_ms *= _COARSE_DISCOUNT
            # The typical cost counts as a sample, so that one try that also started a worker misleads nobody.
            return gain_ms / (statistics.median_low([*front.costs_s[pair], typical_s]) or 1.0)

        return sorted((front for front in fronts if not front.why_done(pair)), key=promise, reverse=True)

    def _request(self, front: Front, pair: Pair) -> Proposed:
        number = self.ledger.requests + 1
        draw = random.Random(f"{self._settings.seed}/{number}")
        lineage = front.policy.propose(draw)
        return Proposed(
            number=number,
            hotspot=front.hotspot.id,
            pair=pair,
            parent=lineage.parent,
            inspirations=lineage.inspirations,
            seed=draw.getrandbits(32),
        )
