"""Prepares the next piece of work on a request, so that it can run on another thread."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autokernel.agents.builtin import BuiltinCoder, BuiltinJudge
from autokernel.agents.llm_pair import LlmCoder, LlmJudge
from autokernel.agents.moves import moves_for
from autokernel.agents.planner import LlmPlanner
from autokernel.agents.roles import Ask, Brief, Draft, Judge
from autokernel.agents.tuner import Setting, next_setting, tunables_of, with_setting
from autokernel.backends.plugins import load_plugin
from autokernel.core.errors import SetupError, UnsupportedError
from autokernel.core.events import Advised, Declined, Generated, Guided, Revised, Step
from autokernel.core.record import digest
from autokernel.pipeline.briefing import Briefing
from autokernel.pipeline.session import Session
from autokernel.search.candidate import Candidate
from autokernel.search.ledger import OpenRequest
from autokernel.search.traits import traits_of

_GUIDANCE_SHOWN = 3


class Outcome(NamedTuple):
    step: Step
    texts: Sequence[str] = ()  # to store before the step is logged


Work = Callable[[Ask], Outcome]


class Workshop:
    """Its methods read the session. The work that they return touches neither the session nor its log."""

    def __init__(self, session: Session, coder: BuiltinCoder | None = None) -> None:
        self._session = session
        self._ledger = session.ledger
        self._briefing = Briefing(session)
        self._coder = coder or _coder_for(session.settings.plugin)

    def wants_counters(self, work: OpenRequest) -> Candidate | None:
        """The parent whose counters the judge should see, if they are still to be collected."""
        request, profile = work.request, self._session.profile
        parent = self._ledger.candidates.get(request.parent or 0)
        if request.task != "write" or work.advice or parent is None or not parent.fitness:
            return None
        on_gpu = profile is not None and profile.hardware.device != "cpu"
        known = (request.hotspot, parent.draft.source) in self._ledger.counters
        refused = any(counters.unavailable for counters in self._ledger.counters.values())
        return parent if on_gpu and self._briefing.deep_enough(parent) and not known and not refused else None

    def next_work(self, work: OpenRequest) -> Work:
        """Built-in work must run one piece at a time, each prepared after the last one's step is logged."""
        request, number = work.request, work.request.number
        winner = self._ledger.fronts[request.hotspot].recollection.winner
        if request.task == "given":
            return _ready(number, Draft(source=self._session.settings.start_from or ""))
        if request.task == "recall" and winner and winner.source:
            return _ready(number, Draft(source=self._session.log.get(winner.source), choices=winner.choices))
        if request.task == "tune":
            return self._tuning(work)
        brief = self._briefing.brief(work)
        if not request.gives_candidate:
            return self._planning(work, brief)
        if (parent := brief.parent) and work.advice is None:

            def advise(ask: Ask) -> Outcome:
                judge: Judge = LlmJudge(ask) if request.pair == "llm" else BuiltinJudge()
                return Outcome(Advised(number=number, advice=judge.advise(brief, parent)))

            return advise
        return self._llm_writing(work, brief) if request.pair == "llm" else self._generating(work, brief)

    def _planning(self, work: OpenRequest, brief: Brief) -> Work:
        number = work.request.number
        if work.request.task == "plan":
            policy = self._ledger.fronts[work.request.hotspot].policies["llm", work.backend]
            tree, moves = policy.outline(), policy.moves
            return lambda ask: Outcome(
                Revised(number=number, edits=LlmPlanner(ask).revise(brief, tree, moves))
            )
        best = sorted(self._ledger.guidance.entries, key=lambda entry: -entry.score)[:_GUIDANCE_SHOWN]
        scored = [(entry.text, entry.uses, entry.score) for entry in best]
        return lambda ask: Outcome(Guided(number=number, guidance=LlmPlanner(ask).guide(brief, scored)))

    def _llm_writing(self, work: OpenRequest, brief: Brief) -> Work:
        number, screens = work.request.number, self._session.settings.screen
        surveyed = self._ledger.fronts[work.request.hotspot].grounds[work.backend].moves is not None

        def write(ask: Ask) -> Outcome:
            try:
                draft = LlmCoder(ask).write(brief)
            except UnsupportedError as error:
                return Outcome(Declined(number=number, cause="unsupported", reason=str(error)))
            if screens and draft.fault is None:
                draft = draft.model_copy(update={"fault": LlmJudge(ask).screen(brief, draft.source)})
            return _generated(number, draft, moves=None if surveyed else moves_for(brief))

        return write

    def _generating(self, work: OpenRequest, brief: Brief) -> Work:
        number, steering = work.request.number, self._briefing.steering(work)
        surveyed = self._ledger.fronts[work.request.hotspot].grounds[work.backend].knobs is not None

        def write(ask: Ask) -> Outcome:
            try:
                draft = self._coder.write(brief, steering)
                knobs = None if surveyed else self._coder.knobs(brief)
            except UnsupportedError as error:
                return Outcome(Declined(number=number, cause="unsupported", reason=str(error)))
            except (SetupError, OSError):
                raise
            except Exception as error:
                # One region that trips the generator must not end the search of all the others.
                reason = f"the generator failed: {type(error).__name__}: {error}"
                return Outcome(Declined(number=number, cause="failed", reason=reason))
            return _generated(
                number, draft, knobs=knobs, moves=None if knobs is None else moves_for(brief, knobs)
            )

        return write

    def _tuning(self, work: OpenRequest) -> Work:
        request = work.request
        base = self._ledger.candidates[request.parent or 0]
        source, tunables = self._briefing.source(base), base.draft.tunables or {}

        def setting_of(draft: Generated) -> Setting:
            own = draft.tunables or {}
            return tuple(own[name][0] if name in own else values[-1] for name, values in tunables.items())

        def is_trial(other: Candidate | OpenRequest) -> bool:
            return other.request.task == "tune" and other.request.parent == base.number

        finished = [base, *filter(is_trial, self._ledger.fronts[request.hotspot].candidates)]
        tried: dict[Setting, float | None] = {setting_of(trial.draft): trial.fitness for trial in finished}
        tried |= {setting_of(w.draft): None for w in self._ledger.open.values() if w.draft and is_trial(w)}

        def tune(ask: Ask) -> Outcome:
            setting = next_setting(tunables, tried, request.seed)
            text = setting and with_setting(source, dict(zip(tunables, setting, strict=True)))
            return _generated(request.number, Draft(source=text) if text else None)

        return tune


def _coder_for(plugin: str | None) -> BuiltinCoder:
    if plugin is None:
        return BuiltinCoder()
    kernels_for = load_plugin(plugin)
    return BuiltinCoder(lambda brief: kernels_for(brief.hotspot.problem.path, brief.target))


def _ready(number: int, draft: Draft) -> Work:
    return lambda ask: _generated(number, draft)


def _generated(number: int, draft: Draft | None, **survey: object) -> Outcome:
    if draft is None:
        return Outcome(Declined(number=number, cause="exhausted", reason="nothing new to try"))
    step = Generated(
        number=number,
        source=digest(draft.source),
        choices=draft.choices,
        fault=draft.fault,
        traits=traits_of(draft.source),
        tunables=tunables_of(draft.source) if draft.choices is None else None,
    )
    return Outcome(step.model_copy(update=survey), [draft.source])
