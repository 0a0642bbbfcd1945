"""A session that follows its log, and keeps what the search itself forgets: when, and at what cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from autokernel.core import events
from autokernel.core.dialogue import Advice, Role
from autokernel.core.events import Event, Replied
from autokernel.pipeline.session import Session
from autokernel.search.candidate import Candidate
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log


class Lead(NamedTuple):
    """A timed candidate became its hotspot's best."""

    minutes: float
    candidate: Candidate


class History(Session):
    """Only to be read: its scheduler cannot propose."""

    def __init__(self, folder: SessionFolder, log: Log) -> None:
        self.length = 0  # in events
        self.minutes: dict[int, float] = {}  # of search, when each candidate was last evaluated
        self.leads: defaultdict[str, list[Lead]] = defaultdict(list)  # by hotspot, on this hardware
        self.replies: defaultdict[int, list[Replied]] = defaultdict(list)  # by request
        self.followed: dict[int, Advice] = {}  # by request: the advice on its parent
        self.calls: Counter[Role] = Counter()
        self.dollars: defaultdict[Role, float] = defaultdict(float)
        self.candidates_at_race = 0
        self.running = folder.has_writer()
        super().__init__(folder, log)

    def catch_up(self) -> None:
        # Asked first: a run that ends in between must not look stopped short of its last events.
        self.running = self.folder.has_writer()
        for event in self.log.replay(after=self.length):
            self._apply(event)

    def _apply(self, event: Event) -> None:
        super()._apply(event)
        self.length += 1
        match event:
            case events.Evaluated():
                self._note_evaluation(self.ledger.candidates[event.number])
            case events.Advised():
                self.followed[event.number] = event.advice
            case Replied():
                self.replies[event.number].append(event)
                self.calls[event.role] += 1
                self.dollars[event.role] += event.reply.dollars or 0.0
            case events.Profiled():
                self.leads.clear()
                for front in self.ledger.fronts.values():
                    front.only_watch()
            case events.Raced():
                self.candidates_at_race = self.ledger.spent.candidates

    def _note_evaluation(self, candidate: Candidate) -> None:
        hotspot, minutes = candidate.request.hotspot, self.ledger.spent.minutes
        self.minutes[candidate.number] = minutes
        if candidate.timing and self.ledger.fronts[hotspot].archive.best is candidate:
            self.leads[hotspot].append(Lead(minutes, candidate))


@contextmanager
def read_history(path: Path | None) -> Iterator[History]:
    """The given session or the latest."""
    folder = SessionFolder.find(path)
    with closing(Log(folder.log_path)) as log:
        yield History(folder, log)
