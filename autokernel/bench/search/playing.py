"""Runs the real scheduler and the built-in pair, with a table where the harness would be."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from autokernel.agents.builtin import BuiltinCoder
from autokernel.agents.mutation import Steering
from autokernel.agents.roles import Brief, Draft
from autokernel.bench.search.table import Table, grid
from autokernel.core.dialogue import Prompt, Reply
from autokernel.core.evaluation import Evaluation
from autokernel.core.events import Budget, Budgeted, Evaluated, Event, Generated, Profiled, Started
from autokernel.core.knob import Choices
from autokernel.core.measurement import Timing
from autokernel.core.profile import ModelIdentity, Profile
from autokernel.core.record import digest
from autokernel.core.settings import Settings
from autokernel.pipeline.session import Session
from autokernel.pipeline.work import Workshop
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log

RANDOM = "random"


class ScratchLog(Log):
    """In memory: thousands of sessions would spend their time waiting for the disk."""

    def __init__(self, *events: Event) -> None:
        self._events, self._texts = list(events), dict[str, str]()

    def replay(self, after: int = 0) -> Iterator[Event]:
        return iter(self._events[after:])

    def append(self, *events: Event) -> None:
        self._events += events

    def put(self, text: str) -> str:
        self._texts[digest(text)] = text
        return digest(text)

    def get(self, name: str) -> str:
        return self._texts[name]


class Space:
    """A table's grid as the coder's space. A kernel's source is its number."""

    def __init__(self, table: Table) -> None:
        self.table, self.knobs = table, table.knobs
        self._kernels = {tuple(c.values()): n for c, n in zip(grid(self.knobs), table.points, strict=True)}

    def source(self, choices: Choices) -> str:
        return str(self._kernels[tuple(choices[knob.name] for knob in self.knobs)])

    def evaluation(self, kernel: int, seen: int) -> Evaluation:
        table, speedup = self.table, self.table.speedups[seen][kernel]
        if not speedup:
            return Evaluation(stage="smoke", reason="its result differs from the reference's")
        eager_ms = table.hotspot.eager_ms
        timing = Timing(
            reference_ms=eager_ms,
            candidate_ms=eager_ms / speedup,
            speedup=speedup,
            interval=(speedup, speedup),
        )
        return Evaluation(stage=None, reason="", timing=timing, evidence=table.kind(kernel).evidence)


class _RandomCoder(BuiltinCoder):
    """The generator's defaults, as every policy gets them, and then any kernel that it has not tried."""

    def write(self, brief: Brief, steering: Steering | None = None) -> Draft | None:
        space, tried = self._generator(brief), {attempt.source for attempt in brief.tried}
        if not tried:
            return super().write(brief)
        kernels = {space.source(choices): choices for choices in grid(space.knobs)}
        untried = [source for source in kernels if source not in tried]
        if not untried:
            return None
        source = random.Random(brief.seed).choice(untried)
        return Draft(source=source, choices=kernels[source])


def open_session(
    spaces: Sequence[Space], folder: Path, policy: str, seed: int, budget: int | None
) -> Session:
    """One hotspot for each table. `folder` gets the regions' sources."""
    tables = [space.table for space in spaces]
    for table in tables:
        (folder / table.hotspot.problem.file).write_text(table.problem, encoding="utf-8")
    profile = Profile(
        identity=ModelIdentity(sources={}, weights=""),
        hardware=tables[0].hardware,
        ceilings=tables[0].ceilings,
        dtype="float32",
        signature="",
        eager_ms=sum(table.hotspot.calls * table.hotspot.eager_ms for table in tables),
        graphs=(),
        hotspots=tuple(table.hotspot for table in tables),
    )
    settings = Settings(
        model_path=Path(tables[0].model), search="refine" if policy == RANDOM else policy, seed=seed
    )
    log = ScratchLog(
        Started(settings=settings),
        Budgeted(limits=Budget(candidates=budget)),
        Profiled(profile=profile, patched_model=""),
    )
    return Session(SessionFolder(folder), log)


def play(
    session: Session, spaces: Sequence[Space], policy: str, seen: int, *, persist: bool
) -> Iterator[dict[str, int]]:
    """After each candidate, the kernel that the search holds best at each hotspot.

    The search sees the pass `seen` of the tables. `persist` reopens plateaus until the budget ends.
    """
    by_hotspot, ledger = {space.table.hotspot.id: space for space in spaces}, session.ledger
    coder = (_RandomCoder if policy == RANDOM else BuiltinCoder)(lambda brief: by_hotspot[brief.hotspot.id])
    workshop = Workshop(session, coder)
    while True:
        if persist and session.scheduler.propose() is None:
            session.record(Budgeted(limits=session.scheduler.limits))
        if (request := session.scheduler.propose()) is None:
            return
        session.record(request)
        space = by_hotspot[request.hotspot]
        while work := ledger.open.get(request.number):
            step, texts = workshop.next_work(work)(_never_asked)
            if not isinstance(step, Generated):
                session.record(cast(Event, step))
                continue
            session.log.put(texts[0])
            kernel = int(texts[0])
            session.record(step.model_copy(update={"traits": space.table.kind(kernel).traits}))
            session.record(Evaluated(number=request.number, evaluation=space.evaluation(kernel, seen)))
            yield {
                name: int(session.log.get(best.draft.source))
                for name, front in ledger.fronts.items()
                if (best := front.archive.best)
            }


def _never_asked(prompt: Prompt) -> Reply:
    raise AssertionError("the built-in pair asks no LLM")
