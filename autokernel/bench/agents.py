"""Races the LLM's best kernel of each hotspot against the built-in coder's and torch.compile."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.pipeline.session import Session, read_session
from autokernel.sandbox.worker import Worker, WorkerError
from autokernel.search.candidate import Candidate
from autokernel.search.front import Front

_DUEL = "autokernel.bench.agents_duel:Duel"
_LIMIT_S = 1200
_RIVALS = 6  # the search's timings may have ranked the generator's kernels wrongly


class HotspotFigure(Record):
    name: str
    rounds: int  # the LLM's candidates that count
    correct: int
    builtin_candidates: int
    race: RaceResult | None  # None if the LLM has no timed kernel


class AgentFigures(Record):
    hotspots: tuple[HotspotFigure, ...]
    geometric_mean: float  # a hotspot with no correct kernel of the LLM's counts as 1


def bench_agents(sessions: Sequence[Path], rounds: int, progress: Progress) -> AgentFigures:
    figures = []
    for path in sessions:
        with read_session(path) as session:
            for front in session.ledger.fronts.values():
                if any(candidate.request.pair == "llm" for candidate in front.candidates):
                    with progress.step(f"Racing {front.hotspot.name} of {session.settings.model_path.name}"):
                        figures.append(_figure(session, front, rounds))
    if not figures:
        raise SetupError("These sessions hold no candidate of an LLM. Give sessions that ran with --llm.")
    mean = statistics.geometric_mean(figure.race.speedup if figure.race else 1.0 for figure in figures)
    return AgentFigures(hotspots=tuple(figures), geometric_mean=mean)


def contenders(front: Front, rounds: int) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
    """The LLM's first rounds, the best that tuning made of each, and the generator's, the fastest first."""
    by_number = sorted(front.candidates, key=lambda candidate: candidate.number)
    written = [c for c in by_number if c.request.pair == "llm"][:rounds]
    tuned = [c for c in by_number if c.request.task == "tune"]
    best = [_fastest_first([w, *(c for c in tuned if c.request.parent == w.number)])[0] for w in written]
    return written, best, _fastest_first([c for c in by_number if c.draft.choices is not None])


def _fastest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.fitness)


def _figure(session: Session, front: Front, rounds: int) -> HotspotFigure:
    written, best, generated = contenders(front, rounds)
    sources = [session.log.get(candidate.draft.source) for candidate in best if candidate.timing]
    rivals = {
        f"built-in {c.number}": session.log.get(c.draft.source) for c in generated[:_RIVALS] if c.timing
    }
    problem, model = session.problem(front.hotspot.id), session.settings.model_path.stem
    return HotspotFigure(
        name=model if session.settings.region else f"{model}: {front.hotspot.name}",
        rounds=len(written),
        correct=sum(candidate.accepted for candidate in written),
        builtin_candidates=len(generated),
        race=_race(problem, sources, rivals) if sources else None,
    )


def _race(problem: Problem, sources: list[str], rivals: dict[str, str]) -> RaceResult:
    with Worker(_DUEL, contained=True, keeps_caches=True) as duel:
        try:
            return duel.call("race", problem, sources, rivals, duel.folder, timeout_s=_LIMIT_S)
        except WorkerError as error:
            raise SetupError(f"The race on {problem.file} failed: {error}") from error
