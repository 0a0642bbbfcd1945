"""How long a long session takes to read back."""

import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from autokernel.bench.search.playing import Space, open_session, play
from autokernel.bench.search.table import Table
from autokernel.core.events import Advised, Budget, Budgeted, Evaluated, Generated
from autokernel.core.record import Record, digest
from autokernel.pipeline.session import read_session
from autokernel.store.log import Log


class Replay(Record):
    policy: str
    candidates: int
    seconds: float


def time_replay(tables: Sequence[Table], policy: str, candidates: int) -> Replay:
    """From the file to the state. The scheduler makes the requests, and past the start the kernels repeat."""
    # No roofline may end this search.
    endless = [
        t.model_copy(update={"hotspot": t.hotspot.model_copy(update={"floor_ms": 1e-9})}) for t in tables
    ]
    spaces, draw = {table.hotspot.id: Space(table) for table in endless}, random.Random(0)
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        session = open_session([*spaces.values()], Path(folder), policy, 0, min(candidates, 20 * len(tables)))
        list(play(session, [*spaces.values()], policy, 0, persist=True))
        ledger, limits = session.ledger, Budgeted(limits=Budget(candidates=candidates))
        real = {name: list(front.candidates) for name, front in ledger.fronts.items()}
        advice = next((c.advice for c in ledger.candidates.values() if c.advice), None)
        while ledger.spent.candidates < candidates:
            if session.scheduler.propose() is None:
                session.record(limits)
            if (request := session.scheduler.propose()) is None:
                break
            twin, number = draw.choice(real[request.hotspot]), request.number
            assert twin.evaluation is not None
            session.record(request)
            if request.parent and advice:
                session.record(Advised(number=number, advice=advice))
            draft = twin.draft
            session.record(
                Generated(
                    number=number, source=digest(str(number)), choices=draft.choices, traits=draft.traits
                )
            )
            session.record(Evaluated(number=number, evaluation=twin.evaluation, seconds=1))
        with closing(Log(session.folder.log_path, create=True)) as log:
            log.append(*session.log.events())
        del session, ledger
        start = time.perf_counter()
        with read_session(Path(folder)) as replayed:
            seconds = time.perf_counter() - start
            return Replay(policy=policy, candidates=replayed.ledger.spent.candidates, seconds=seconds)
