"""What a session has spent and found. Imports no torch."""

from pathlib import Path
from typing import Literal

from autokernel.core.events import Pair
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.pipeline.outcome import outcome
from autokernel.pipeline.session import Session, read_session
from autokernel.search.budget import Spent
from autokernel.search.front import Front

State = Literal["running", "stopped", "finished"]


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


def describe(session: Session, *, running: bool) -> Status:
    pairs: list[Pair] = ["builtin", "llm"] if session.settings.llm else ["builtin"]
    return Status(
        session=session.folder.path,
        model=session.settings.model_path,
        state="running" if running else "finished" if session.finished else "stopped",
        spent=session.ledger.spent,
        cost_known=session.settings.llm is None or session.scheduler.limits.dollars is not None,
        hotspots=tuple(_describe_front(front, pairs) for front in session.ledger.fronts.values()),
        race=session.result.verdict.race if session.result else None,
        outcome=outcome(session),
    )


def _describe_front(front: Front, pairs: list[Pair]) -> HotspotStatus:
    hotspot = front.hotspot
    reasons = [reason for pair in pairs if (reason := front.why_done(pair))]
    return HotspotStatus(
        id=hotspot.id,
        name=hotspot.name,
        grain=hotspot.grain,
        share=hotspot.share,
        calls=hotspot.calls,
        candidates=len(front.candidates),
        correct=front.correct,
        cells=len(front.archive.elites),
        best_speedup=front.best.speedup if front.best else None,
        done="; ".join(dict.fromkeys(reasons)) if len(reasons) == len(pairs) else None,
    )
