"""How busy one driver keeps many devices. Only the evaluations are simulated: each one sleeps.

The profile, the policies, the generator, the run loop and the session's log on disk are the real ones.
"""

import random
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.events import Budget, Budgeted, Profiled, Started
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.core.profile import Profile
from autokernel.core.progress import Progress
from autokernel.core.record import Record
from autokernel.core.settings import Settings
from autokernel.executor.interface import SUBMISSIONS_PER_DEVICE
from autokernel.executor.local import LocalExecutor
from autokernel.pipeline.searching import Search
from autokernel.pipeline.session import Session
from autokernel.profiling.profile import profile_model
from autokernel.search.policies import POLICIES
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log

MODEL = Path(__file__).with_name("slots_model.py")
_REJECTED_SHARE = 0.1
# Simulated kernels start slow and keep improving, or the search would end on a plateau before its time.
_FIRST_HEADROOM, _PROGRESS = 50, 0.98


class Load(NamedTuple):
    slots: int
    evaluation_s: float
    search_s: float  # for each policy


class Occupancy(Record):
    policy: str
    candidates: int
    busy: float  # of all the slots' time from the search's first moment to the end of its budget
    driver_ms: float  # of processor time, for each candidate
    ended: str


class SlotsReport(Record):
    evaluations: Literal["simulated"] = "simulated"
    slots: int
    evaluation_s: float
    search_s: float
    hotspots: int
    policies: tuple[Occupancy, ...]


class SleepingDevices(LocalExecutor):
    """Takes as many submissions as a cluster of that size does. Its verdicts are made up."""

    def __init__(self, load: Load, profile: Profile) -> None:
        super().__init__(Progress())
        self.shares_processor = False
        self.spans: list[tuple[float, float]] = []
        self._load = load
        self._tries: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(load.slots)
        self._hotspots = {hotspot.problem.file: hotspot for hotspot in profile.hotspots}

    @property
    def slots(self) -> int:
        return SUBMISSIONS_PER_DEVICE * self._load.slots

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        return self._threads.submit(self._sleep, problem, source)

    def busy(self, start: float, end: float) -> float:
        inside = sum(max(0.0, min(until, end) - max(since, start)) for since, until in self.spans)
        return inside / (self._load.slots * (end - start))

    def _sleep(self, problem: Problem, source: str) -> Evaluation:
        since = time.monotonic()
        time.sleep(self._load.evaluation_s)
        self.spans.append((since, since + self._load.evaluation_s))  # a late waking is not work
        draw, hotspot = random.Random(source), self._hotspots[problem.file]
        if draw.random() < _REJECTED_SHARE:
            return Evaluation(stage="smoke", reason="simulated")
        self._tries[problem.file] += 1
        headroom = _FIRST_HEADROOM * _PROGRESS ** self._tries[problem.file] * draw.lognormvariate(0, 0.05)
        candidate_ms = hotspot.floor_ms + hotspot.eager_ms * headroom
        speedup = hotspot.eager_ms / candidate_ms
        timing = Timing(
            reference_ms=hotspot.eager_ms,
            candidate_ms=candidate_ms,
            speedup=speedup,
            interval=(speedup, speedup),
        )
        evidence = Evidence(backend="cpp", launches=1, accumulators=draw.choice((1, 4, 12, 24)))
        return Evaluation(stage=None, reason="simulated", timing=timing, evidence=evidence)


def measure(model_path: Path, load: Load, progress: Progress) -> SlotsReport:
    import autokernel.codegen.generator  # noqa: F401  # or the first policy alone would pay for torch's import

    with tempfile.TemporaryDirectory(prefix="autokernel-slots-") as root:
        profile = profile_model(model_path, Path(root), progress)
        rows = []
        for policy in POLICIES:
            with progress.step(f"Searching with {policy}, on simulated devices"):
                settings = Settings(model_path=model_path, search=policy)
                rows.append(occupy(settings, profile, load, Path(root, policy)))
    return SlotsReport(**load._asdict(), hotspots=len(profile.hotspots), policies=tuple(rows))


def occupy(settings: Settings, profile: Profile, load: Load, path: Path) -> Occupancy:
    folder = SessionFolder.make(path, settings.model_path)
    with (
        closing(Log(folder.log_path, create=True)) as log,
        closing(SleepingDevices(load, profile)) as devices,
    ):
        limits = Budget(minutes=load.search_s / 60)
        log.append(
            Started(settings=settings), Budgeted(limits=limits), Profiled(profile=profile, patched_model="")
        )
        session = Session(folder, log)
        start, worked = time.monotonic(), time.process_time()
        Search(session, devices, {}, Progress()).run()
        candidates = session.ledger.spent.candidates
        return Occupancy(
            policy=settings.search,
            candidates=candidates,
            busy=devices.busy(start, start + load.search_s),
            driver_ms=1e3 * (time.process_time() - worked) / max(1, candidates),
            ended=session.scheduler.why_over(),
        )
