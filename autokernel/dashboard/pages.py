"""The pages of a session as HTML, each under a name: "", "hotspot/ID", "candidate/N" or "system/DIGEST"."""

import inspect
from typing import NamedTuple, get_args

import jinja2

from autokernel.core.dialogue import Prompt, Reply
from autokernel.core.evaluation import Evaluation, Stage
from autokernel.core.metrics import METRICS
from autokernel.core.race import tell_memory
from autokernel.dashboard import answer, charts, wording
from autokernel.dashboard.coverage import coverage_of
from autokernel.dashboard.grid import grid_of
from autokernel.dashboard.history import History
from autokernel.dashboard.listing import diff_hunks, source_lines
from autokernel.pipeline.outcome import left_to_pytorch
from autokernel.pipeline.status import describe
from autokernel.search.candidate import Candidate
from autokernel.search.front import Front
from autokernel.search.lessons import change_of

_LISTED_CANDIDATES = 500  # in a hotspot's table. Its charts have them all
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,  # folding constants takes longer than it saves
)
_templates.filters |= dict(inspect.getmembers(wording, inspect.isfunction), change_of=change_of)


def render(name: str, **values: object) -> str:
    return _templates.get_template(f"{name}.html.j2").render(values)


class Call(NamedTuple):
    prompt: Prompt
    reply: Reply
    system_page: str


class Headroom(NamedTuple):
    """Where a hotspot's best kernel stands, or eager if that is faster."""

    reached: float  # the floor's time over its own
    left_ms: float  # above the floor, in one call of the model


class Pages:
    """Of the session as it is now. Make new ones once it has caught up."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._status = describe(history, running=history.running)
        self._coverage = coverage_of(history)
        self.system_pages: dict[str, str] = {}  # by their text: many calls share one long system prompt

    def page(self, name: str) -> str | None:
        """None if the session has no such page."""
        kind, _, key = name.partition("/")
        history, ledger = self._history, self._history.ledger
        if not name:
            return self._overview()
        if kind == "hotspot" and key in ledger.fronts:
            return self._hotspot(ledger.fronts[key])
        if kind == "candidate" and key.isdecimal() and len(key) < 19 and int(key) in ledger.candidates:
            return self._candidate(ledger.candidates[int(key)])
        if kind == "system" and any(key == each.prompt for own in history.replies.values() for each in own):
            return self._render("system", prompt=self._prompt(key))
        return None

    def missing(self, why: str) -> str:
        return self._render("missing", why=why)

    def _overview(self) -> str:
        history, race = self._history, self._status.race
        fronts = sorted(history.ledger.fronts.values(), key=lambda front: -front.hotspot.share)
        charted = sorted(fronts, key=lambda front: front.best is None)[: charts.COLOURS]
        return self._render(
            "overview",
            headline=answer.headline(history),
            race=race,
            contenders=race and answer.contenders(race),
            rounds=race and answer.rounds(race),
            extra_memory=race and race.extra_bytes and tell_memory(race.extra_bytes),
            reasons=left_to_pytorch(history)
            if history.finished
            else history.profile and history.profile.notes,
            fronts=fronts,
            charted=charted,
            progress=charts.progress(history, charted),
            roofline=history.profile and charts.roofline(history.profile.ceilings, charted),
        )

    def _hotspot(self, front: Front) -> str:
        return self._render(
            "hotspot",
            front=front,
            state=next(each for each in self._status.hotspots if each.id == front.hotspot.id),
            grid=grid_of(front.archive),
            attempts=charts.attempts(self._history, front),
            family_tree=charts.family_tree(front),
            listed=front.candidates[-_LISTED_CANDIDATES:],
        )

    def _candidate(self, candidate: Candidate) -> str:
        history, request = self._history, candidate.request
        front, parent = history.ledger.fronts.get(request.hotspot), request.parent
        before = None if parent is None else history.ledger.candidates[parent]
        source = history.log.get(candidate.draft.source)
        stretches = candidate.advice.lines if candidate.advice else ()
        lines = source_lines(source)
        return self._render(
            "candidate",
            candidate=candidate,
            front=front,
            parent=before,
            children=[c for c in front.candidates if c.request.parent == candidate.number] if front else [],
            stages=_stages(candidate.evaluation),
            lines=lines,
            marked={n for n in range(1, len(lines) + 1) if any(a <= n <= b for a, b in stretches)},
            hunks=before and diff_hunks(history.log.get(before.draft.source), source),
            counters=history.ledger.counters.get((request.hotspot, candidate.draft.source)),
            metrics=METRICS,
            followed=history.followed.get(candidate.number),
            calls=[self._call(each.prompt, each.reply) for each in history.replies.get(candidate.number, ())],
        )

    def _prompt(self, name: str) -> Prompt:
        return Prompt.model_validate_json(self._history.log.get(name))

    def _call(self, name: str, reply: Reply) -> Call:
        prompt = self._prompt(name)
        return Call(prompt, reply, self.system_pages.setdefault(prompt.system, f"system/{name}"))

    def _render(self, name: str, **values: object) -> str:
        shared = {"history": self._history, "status": self._status, "coverage": self._coverage}
        return render(name, headroom=_headroom, **shared, **values)


def _headroom(front: Front) -> Headroom:
    hotspot, now_ms = front.hotspot, front.fastest_ms
    return Headroom(hotspot.floor_ms / now_ms, max(0.0, now_ms - hotspot.floor_ms) * hotspot.calls)


def _stages(evaluation: Evaluation | None) -> dict[Stage, str]:
    """They run in this order, and the first fault ends the check."""
    names = get_args(Stage)
    if evaluation is None or not (evaluation.ran or evaluation.rejected):
        return dict.fromkeys(names, "not run")
    passed = names.index(evaluation.stage) if evaluation.stage else len(names)
    outcomes = ["passed"] * passed + ["failed"] + ["no verdict"] * len(names)
    return dict(zip(names, outcomes, strict=False))
