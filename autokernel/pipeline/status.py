"""What a session has spent and found. Imports no torch."""

from pathlib import Path
from statistics import median
from typing import Literal

from autokernel.core.evaluation import ModelVerdict, RaceResult
from autokernel.core.events import Pair
from autokernel.core.record import Record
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


def outcome(session: Session) -> str:
    """One sentence: what there is to export, or why there is nothing."""
    if session.result:
        return tell_verdict(session.result.verdict)
    if not session.finished:
        return "There is no result yet: the session has not reached its final race."
    fronts = session.ledger.fronts.values()
    if any(front.best for front in fronts):
        return "No set of the kernels found could be assembled into a faster model."
    if any(front.correct for front in fronts):
        return "The correct kernels are untimed, since Triton ran in its interpreter. They get no patch."
    if not fronts:
        return "The model has no region that a kernel could replace."
    return "No correct kernel was found."


def tell_verdict(verdict: ModelVerdict) -> str:
    race = verdict.race
    if not verdict.accepted:
        return f"The patched model failed its check: {verdict.reason}"
    if race is None:
        return f"The patched model passed its check, but was not raced: {verdict.reason}"
    low, high = race.interval
    figures = (
        f"{race.optimized_ms:.4g} ms against {median(race.samples_ms[race.best_baseline]):.4g} ms, "
        f"a speedup of {race.speedup:.2f}x (95% interval {low:.2f} to {high:.2f})"
    )
    if race.compile_ms is None:
        why = "; ".join(dict.fromkeys(race.skipped.values()))
        return f"No torch.compile baseline ran, so there is no verified win: {why}"
    if race.won:
        return f"The patched model beats the best baseline, {race.best_baseline}: {figures}."
    if high < 1:
        return f"The patched model loses to {race.best_baseline}, which is faster: {figures}."
    return f"The patched model is not measurably faster than {race.best_baseline}: {figures}."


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
