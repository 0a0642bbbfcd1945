"""What a session has spent and found. Imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from autokernel.core.evaluation import Backend
from autokernel.core.events import Pair, Task
from autokernel.core.plan import Intention
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.pipeline.outcome import outcome
from autokernel.pipeline.session import Session, read_session
from autokernel.search.archive import cell_of
from autokernel.search.budget import Spent
from autokernel.search.candidate import Candidate
from autokernel.search.front import Front
from autokernel.search.ledger import Ledger
from autokernel.search.lessons import change_of

State = Literal["running", "stopped", "finished"]
Verdict = Literal["correct", "rejected", "unproven"]
_ORIGINS = {"given": "yours", "recall": "memory", "tune": "tuner", "repair": "LLM repair"}
CODERS: dict[Pair, str] = {"builtin": "built-in", "llm": "LLM"}


class CandidateStatus(Record):
    number: int
    parent: int | None
    coder: Pair
    backend: Backend
    task: Task
    change: str | None  # from its parent
    cell: str | None
    verdict: Verdict
    speedup: float | None  # over the eager region


class TreeStatus(Record):
    coder: Pair
    backend: Backend
    nodes: tuple[Intention, ...]  # each before those under it


class HotspotStatus(Record):
    id: str
    name: str
    grain: str
    share: float
    calls: int
    candidates: int
    correct: int
    cells: int
    best_speedup: float | None  # over the eager region
    done: str | None  # why the search has moved on
    archive: tuple[CandidateStatus, ...] = ()  # the fastest first
    lineage: tuple[CandidateStatus, ...] = ()  # from the best elite's first ancestor to itself
    trees: tuple[TreeStatus, ...] = ()


class Status(Record):
    session: Path
    model: Path
    state: State
    spent: Spent
    cost_known: bool
    hotspots: tuple[HotspotStatus, ...]
    race: RaceResult | None
    outcome: str


def status(path: Path | None) -> Status:
    with read_session(path) as session:
        return describe(session, running=session.folder.has_writer())


def tell_origin(task: Task, coder: Pair) -> str:
    """Where a candidate came from, in a word or two."""
    return _ORIGINS.get(task, CODERS[coder])


def state_of(session: Session, *, running: bool) -> State:
    return "running" if running else "finished" if session.finished else "stopped"


def describe(session: Session, *, running: bool) -> Status:
    return Status(
        session=session.folder.path,
        model=session.settings.model_path,
        state=state_of(session, running=running),
        spent=replace(session.ledger.spent),
        cost_known=session.settings.llm is None or session.scheduler.limits.dollars is not None,
        hotspots=tuple(_describe_front(front, session.ledger) for front in session.ledger.fronts.values()),
        race=session.race,
        outcome=outcome(session),
    )


def _describe_front(front: Front, ledger: Ledger) -> HotspotStatus:
    hotspot, pairs, best = front.hotspot, front.pairs, front.archive.best
    reasons = [reason for pair in pairs if (reason := front.why_done(pair))]
    return HotspotStatus(
        id=hotspot.id,
        name=hotspot.name,
        grain=hotspot.grain,
        share=hotspot.share,
        calls=hotspot.calls,
        candidates=len(front.candidates),
        correct=front.correct,
        cells=len(front.archive.cells),
        best_speedup=front.best.speedup if front.best else None,
        done="; ".join(dict.fromkeys(reasons)) if len(reasons) == len(pairs) else None,
        archive=tuple(map(_describe_candidate, front.archive.ranked)),
        lineage=tuple(map(_describe_candidate, best.ancestry(ledger.candidates) if best else ())),
        trees=tuple(
            TreeStatus(coder=pair, backend=backend, nodes=tuple(nodes))
            for (pair, backend), policy in front.policies.items()
            if len(nodes := policy.outline()) > 1
        ),
    )


def _describe_candidate(candidate: Candidate) -> CandidateStatus:
    request, cell = candidate.request, cell_of(candidate)
    return CandidateStatus(
        number=candidate.number,
        parent=request.parent,
        coder=request.pair,
        backend=candidate.backend,
        task=request.task,
        change=change_of(candidate),
        cell=str(cell) if cell else None,
        verdict="correct" if candidate.accepted else "rejected" if candidate.rejected else "unproven",
        speedup=candidate.speedup,
    )
