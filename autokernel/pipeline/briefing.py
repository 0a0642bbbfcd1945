"""Turns the search's state into what coders and judges are told."""

from autokernel.agents.mutation import Steering
from autokernel.agents.roles import Attempt, Brief
from autokernel.pipeline.session import Session
from autokernel.search.candidate import Candidate
from autokernel.search.ledger import OpenRequest

_LONGEST_GENERATED = 40_000  # characters. An unrolled loop is a bar for an LLM, and nothing to build on


class Briefing:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sources: dict[str, str] = {}

    def source(self, candidate: Candidate) -> str:
        name = candidate.draft.source
        if name not in self._sources:
            self._sources[name] = self._session.log.get(name)
        return self._sources[name]

    def brief(self, work: OpenRequest) -> Brief:
        session, request = self._session, work.request
        settings, profile, ledger = session.settings, session.profile, session.ledger
        assert profile is not None
        front, aim = ledger.fronts[request.hotspot], request.aim
        # The choices of another back end would mean nothing to this one's generator.
        own = [c for c in front.candidates if c.evaluation and c.backend == work.backend]
        attempts = {candidate.number: self._attempt(candidate) for candidate in own}
        usable = {
            number: attempt
            for number, attempt in attempts.items()
            if request.pair == "builtin"
            or attempt.choices is None
            or len(attempt.source) <= _LONGEST_GENERATED
        }
        parent = usable.get(request.parent or 0)
        if parent and work.advice:
            parent = parent.model_copy(update={"advice": work.advice})
        return Brief(
            hotspot=session.located(front.hotspot),
            hardware=profile.hardware,
            ceilings=profile.ceilings,
            backend=work.backend,
            parent=parent,
            inspirations=tuple(usable[number] for number in request.inspirations if number in usable),
            tried=tuple(attempts.values()),
            siblings=tuple(attempts[c.number] for c in own if parent and c.request.parent == request.parent),
            seed=request.seed,
            target=settings.target or profile.hardware.target,
            intention=aim.intention,
            hints=aim.hints,
            guidance=ledger.guidance.entries[aim.guidance or 0].text,
            lessons=front.recollection.lessons,
            playbooks=settings.playbooks,
            keeps_signature=settings.start_from is not None,
        )

    def steering(self, work: OpenRequest) -> Steering:
        ledger, request = self._session.ledger, work.request
        front = ledger.fronts[request.hotspot]
        ground, winner = front.grounds[work.backend], front.recollection.winner
        drafts = [draft for number in ground.open if (draft := ledger.open[number].draft)]
        priors = {(k.name, v): ground.effects.prior(k, v) for k in ground.knobs or () for v in k.values}
        return Steering(
            knobs=request.aim.knobs,
            priors=priors if front.policies["builtin", work.backend].learns else None,
            pending=[draft.choices for draft in drafts if draft.choices is not None],
            sources={draft.source for draft in drafts},
            start=winner.choices if winner and request.task == "recall" else None,
        )

    def deep_enough(self, candidate: Candidate) -> bool:
        """Counters are held back until a kernel's structure has had time to settle."""
        return candidate.depth >= self._session.settings.counters_after

    def _attempt(self, candidate: Candidate) -> Attempt:
        assert candidate.evaluation is not None
        counters = self._session.ledger.counters.get((candidate.request.hotspot, candidate.draft.source))
        return Attempt(
            source=self.source(candidate),
            choices=candidate.draft.choices,
            evaluation=candidate.evaluation,
            advice=candidate.advice,
            counters=counters if self.deep_enough(candidate) else None,
            intention=candidate.request.aim.intention,
        )
