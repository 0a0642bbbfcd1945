"""A session: its folder, its log, and the state that the log replays to. Imports no torch."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.events import Assembled, Event, Finished, Profiled, Raced, Started
from autokernel.core.problem import Problem
from autokernel.core.profile import Hotspot, Profile
from autokernel.core.race import RaceResult
from autokernel.search.scheduler import Scheduler
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log


class Session:
    def __init__(self, folder: SessionFolder, log: Log) -> None:
        self.folder = folder
        self.log = log
        events = log.replay()
        if not isinstance(started := next(events, None), Started):
            raise SetupError(f"The session in {folder.path} never started. Run autokernel optimize again.")
        self.settings = started.settings
        self.scheduler = Scheduler(self.settings)
        self.ledger = self.scheduler.ledger
        self.profile: Profile | None = None
        self.patched_model: str | None = None
        self.profiles = 0  # one for each change of hardware
        self.assembled: Assembled | None = None
        self.awaits_race = False
        self.result: Raced | None = None  # the latest, whatever it says
        self.finished: Finished | None = None
        self._apply(started)
        for event in events:
            self._apply(event)

    @property
    def race(self) -> RaceResult | None:
        """The latest, won or lost."""
        return self.result.verdict.race if self.result else None

    def record(self, event: Event) -> None:
        self.log.append(event)
        self._apply(event)

    def located(self, hotspot: Hotspot) -> Hotspot:
        """The hotspot with its problem where the session is now."""
        problem = hotspot.problem.model_copy(update={"folder": self.folder.path / hotspot.problem.folder})
        return hotspot.model_copy(update={"problem": problem})

    def problem(self, hotspot: str) -> Problem:
        return self.located(self.ledger.fronts[hotspot].hotspot).problem

    def store_files(self, files: Mapping[str, str]) -> dict[str, str]:
        return {path: self.log.put(text) for path, text in files.items()}

    def load_files(self, digests: Mapping[str, str]) -> dict[str, str]:
        return {path: self.log.get(name) for path, name in digests.items()}

    def _apply(self, event: Event) -> None:
        self.scheduler.apply(event)
        self.finished = event if isinstance(event, Finished) else None
        match event:
            case Profiled():
                self.profile, self.patched_model = event.profile, event.patched_model
                self.profiles += 1
                self.assembled, self.awaits_race, self.result = None, False, None
            case Assembled():
                if not event.kernel_files:
                    self.awaits_race, self.result = False, None
                elif self.assembled is None or event.kernel_files != self.assembled.kernel_files:
                    self.awaits_race = True
                self.assembled = event
            case Raced():
                self.awaits_race, self.result = False, event


@contextmanager
def read_session(path: Path | None) -> Iterator[Session]:
    """The given session or the latest, as it is now. Never waits for a run to end."""
    folder = SessionFolder.find(path)
    with closing(Log(folder.log_path)) as log:
        yield Session(folder, log)
