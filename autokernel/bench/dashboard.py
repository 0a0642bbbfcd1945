"""How long the dashboard takes to open a long session."""

import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, cast

from autokernel.bench.browser import chromium, running_dashboard
from autokernel.core.errors import SetupError
from autokernel.core.events import Event, Generated, Proposed, Replied, Step
from autokernel.core.plan import Aim
from autokernel.core.progress import Progress
from autokernel.core.record import Record
from autokernel.pipeline.session import Session, read_session
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_DRAWN = "main:has({}):not(:has(.chart:not(.drawn)))"
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


class Opening(Record):
    """Medians, in seconds."""

    candidates: int
    hotspots: int
    opens_s: float  # from starting the command to the overview with its charts painted
    range_s: tuple[float, float]  # of that
    listens_s: float  # the part of it until the command prints its address
    hotspot_s: float  # from there to the hotspot with the most candidates
    candidate_s: float  # from there to its last candidate


def measure(path: Path | None, candidates: int, repeats: int, progress: Progress) -> Opening:
    with tempfile.TemporaryDirectory(prefix="autokernel-") as scratch, chromium() as browser:
        with read_session(path) as session, progress.step(f"Growing a copy to {candidates:,} candidates"):
            grow(session, SessionFolder(Path(scratch)), candidates)
        with read_session(Path(scratch)) as grown:
            fronts, total = grown.ledger.fronts, grown.ledger.spent.candidates
        busiest = max(fronts.values(), key=lambda front: len(front.candidates))
        pages = f"hotspot/{busiest.hotspot.id}", f"candidate/{busiest.candidates[-1].number}"
        with progress.step(f"Opening it {repeats} times"):
            laps = [_open(browser, Path(scratch), *pages) for _ in range(repeats)]
    listens, opens, hotspot, candidate = zip(*laps, strict=True)
    return Opening(
        candidates=total,
        hotspots=len(fronts),
        opens_s=statistics.median(opens),
        range_s=(min(opens), max(opens)),
        listens_s=statistics.median(listens),
        hotspot_s=statistics.median(hotspot),
        candidate_s=statistics.median(candidate),
    )


def grow(session: Session, folder: SessionFolder, candidates: int) -> None:
    """Writes a copy of the session in which its candidates repeat, with their prompts and verdicts."""
    events = session.log.events()
    if not any(front.candidates for front in session.ledger.fronts.values()):
        raise SetupError(f"The session in {session.folder.path} has no candidate. Give another one.")
    end = 1 + max(position for position, event in enumerate(events) if isinstance(event, Step))
    missing = max(0, candidates - session.ledger.spent.candidates)
    repeated = itertools.chain.from_iterable(itertools.islice(_repeats(session, events), missing))
    texts = {event.source for event in events if isinstance(event, Generated)}
    texts |= {event.prompt for event in events if isinstance(event, Replied)}
    with closing(Log(folder.log_path, create=True)) as log:
        log.append(*events[:end], *repeated, *events[end:])
        for name in texts.union(session.result.files.values() if session.result else ()):
            log.put(session.log.get(name))


def _repeats(session: Session, events: list[Event]) -> Iterator[list[Event]]:
    """The events of one more candidate each time. A family's repeat descends from the original."""
    ledger, steps = session.ledger, defaultdict(list)
    for event in events:
        if isinstance(event, Step):
            steps[event.number].append(event)
    originals = [each.request for each in ledger.candidates.values() if each.request.hotspot in ledger.fronts]
    for shift in itertools.count(ledger.requests, ledger.requests):
        for request in originals:
            number, parent = (
                request.number + shift,
                request.parent + shift if request.parent else request.number,
            )
            again: Proposed = request.model_copy(update={"number": number, "parent": parent, "aim": Aim()})
            yield [
                again,
                *(cast(Event, s.model_copy(update={"number": number})) for s in steps[request.number]),
            ]


def _open(browser: "Browser", session: Path, hotspot: str, candidate: str) -> tuple[float, ...]:
    """A new process, and a browser tab with empty caches."""
    with browser.new_context() as context:
        tab = context.new_page()

        def visit(url: str, landmark: str, start: float) -> float:
            tab.goto(url, wait_until="commit")
            tab.wait_for_function("found => document.querySelector(found)", arg=_DRAWN.format(landmark))
            tab.evaluate(_PAINTED)
            return time.perf_counter() - start

        start = time.perf_counter()
        with running_dashboard(session) as address:
            return (
                time.perf_counter() - start,
                visit(address, "#hotspots", start),
                visit(f"{address}#{hotspot}", "#archive", time.perf_counter()),
                visit(f"{address}#{candidate}", "#source", time.perf_counter()),
            )
