"""Performs the scheduler's requests, many at a time, and logs each piece of work as soon as it is done."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeVar

from autokernel.core.dialogue import OverBudgetError, Prompt, Reply
from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.events import Counted, Declined, Evaluated, Generated, Pair, Proposed, Waited
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.executor.interface import Executor
from autokernel.pipeline.journal import Journal
from autokernel.pipeline.metering import Clients, Meter, StoppedError
from autokernel.pipeline.narration import Narrator
from autokernel.pipeline.session import Session
from autokernel.pipeline.work import Outcome, Work, Workshop
from autokernel.search.ledger import OpenRequest
from autokernel.store.disk import mentions_full_disk, require_room

Result = TypeVar("Result")

_LONGEST_WAIT_S = 3600.0


class _Job(NamedTuple):
    place: Literal["device", "llm"]
    future: Future[Any]
    finish: Callable[[Future[Any], float], None]  # also takes the seconds that it took
    started: float


class Search:
    """One process's part of a session's search. It takes up open requests where the last one left them.

    Built-in work runs on the caller's thread, an LLM's on a thread of its own, and the rest on the executor.
    """

    def __init__(
        self,
        session: Session,
        executor: Executor,
        clients: Clients,
        progress: Progress,
        workshop: Workshop | None = None,
    ) -> None:
        self._session = session
        self._ledger = session.ledger
        self._executor = executor
        self._narrator = Narrator(session.ledger, progress)
        self._workshop = workshop or Workshop(session)
        self._journal = Journal(session)
        self._meter = Meter(session, self._journal, clients, progress)
        self._jobs: dict[int, _Job] = {}  # by request
        self._parked: set[int] = set()  # they need a call, and the time is up
        self._on_device: set[tuple[str, str]] = set()  # hotspot and source
        self._met_full_disk: set[int] = set()

    def run(self) -> None:
        try:
            self._meter.settle_lost_calls()
            while self._advance():
                pass
        except Exception:
            self._meter.stop()  # what is in flight is paid for, so its replies are worth the wait
            futures.wait([job.future for job in self._jobs.values() if job.place == "llm"])
            raise
        finally:
            self._meter.stop(close=True)

    def _advance(self) -> bool:
        """Does one piece of built-in work, or waits for a job. False once nothing is left."""
        with self._journal.lock:
            for number, job in list(self._jobs.items()):
                if job.future.done():
                    del self._jobs[number]
                    job.finish(job.future, time.monotonic() - job.started)
            seconds_left = self._journal.seconds_left
            if seconds_left <= 0 and not self._meter.stopped:
                self._meter.stop()
                for number in list(self._ledger.open)[:1]:
                    self._journal.record(Waited(number=number))
            own = self._start_jobs()
        if own:
            started = time.monotonic()
            outcome = own(_no_llm)
            with self._journal.lock:
                self._keep(outcome, time.monotonic() - started)
        elif self._jobs:
            timeout_s = None if self._meter.stopped else min(seconds_left, _LONGEST_WAIT_S)
            futures.wait([job.future for job in self._jobs.values()], timeout_s, futures.FIRST_COMPLETED)
        return bool(own or self._jobs)

    def _start_jobs(self) -> Work | None:
        """Oldest request first, up to the first piece of built-in work, which it returns."""
        for work in list(self._ledger.open.values()):
            if own := self._start(work):
                return own
        while request := self._session.scheduler.propose(self._free_pairs()):
            self._session.record(request)
            if own := self._start(self._ledger.open[request.number]):
                return own
        return None

    def _free_pairs(self) -> list[Pair]:
        requests = self._ledger.open.values()
        for_device = sum(work.request.pair == "builtin" or work.draft is not None for work in requests)
        for_llm = sum(work.request.pair == "llm" for work in requests)
        room: dict[Pair, int] = {
            "builtin": self._executor.slots - for_device,
            "llm": self._session.settings.parallel - for_llm,
        }
        return [pair for pair, places in room.items() if places > 0]

    def _start(self, work: OpenRequest) -> Work | None:
        request = work.request
        if request.number in self._jobs or request.number in self._parked:
            return None
        if work.draft:
            self._evaluate(request, work.draft)
        elif parent := self._workshop.wants_counters(work):
            self._count(request, parent.draft.source)
        elif request.pair == "llm":
            self._consult(work)
        elif not (self._executor.shares_processor and self._on_device):
            return self._workshop.next_work(work)
        return None

    def _consult(self, work: OpenRequest) -> None:
        number = work.request.number
        piece, ask = self._workshop.next_work(work), self._meter.asker(work)

        def finish(future: Future[Outcome], work_s: float) -> None:
            try:
                self._keep(future.result(), work_s)
            except OverBudgetError as error:
                self._keep(Outcome(Declined(number=number, cause="dollars", reason=str(error))), work_s)
            except StoppedError:
                self._parked.add(number)

        self._jobs[number] = _Job("llm", _in_background(lambda: piece(ask)), finish, time.monotonic())

    def _evaluate(self, request: Proposed, draft: Generated) -> None:
        if draft.fault is not None:
            return self._judged(request, Evaluation(stage="smoke", reason=draft.fault), 0.0)
        # A repeated source keeps its verdict: timing it again would only reward luck.
        twin = self._ledger.fronts[request.hotspot].by_source.get(draft.source)
        if twin and twin.evaluation:
            return self._judged(request, twin.evaluation, 0.0)

        def finish(evaluation: Evaluation, work_s: float) -> None:
            if evaluation.rejected:
                require_room(self._session.folder.path, evaluation.reason)
                if mentions_full_disk(evaluation.reason) and request.number not in self._met_full_disk:
                    return self._met_full_disk.add(request.number)  # it may have been full a moment ago
            self._judged(request, evaluation, work_s)

        self._submit(request, draft.source, self._executor.evaluate, finish)

    def _count(self, request: Proposed, source: str) -> None:
        def finish(counters: Counters, _: float) -> None:
            self._narrator.counted(counters)
            self._session.record(Counted(hotspot=request.hotspot, source=source, counters=counters))

        self._submit(request, source, self._executor.count, finish)

    def _submit(
        self,
        request: Proposed,
        source: str,
        submit: Callable[[Problem, str], Future[Result]],
        use: Callable[[Result, float], None],
    ) -> None:
        """Does nothing while the device is full or has this source already."""
        key = request.hotspot, source
        if key in self._on_device or len(self._on_device) >= self._executor.slots:
            return

        def finish(future: Future[Result], work_s: float) -> None:
            self._on_device.remove(key)
            try:
                result = future.result()
            except MachineError:
                raise
            except SetupError as error:  # the region's own reference does not run
                return self._keep(
                    Outcome(Declined(number=request.number, cause="failed", reason=str(error))), work_s
                )
            use(result, work_s)

        started = time.monotonic()
        future = submit(self._session.problem(request.hotspot), self._session.log.get(source))
        self._jobs[request.number] = _Job("device", future, finish, started)
        self._on_device.add(key)

    def _judged(self, request: Proposed, evaluation: Evaluation, work_s: float) -> None:
        evaluation = evaluation.beside_floor(self._ledger.fronts[request.hotspot].hotspot.floor_ms)
        self._journal.record(Evaluated(number=request.number, evaluation=evaluation), work_s)
        self._narrator.judged(request, evaluation)

    def _keep(self, outcome: Outcome, work_s: float) -> None:
        step = outcome.step
        request = self._ledger.open[step.number].request
        for text in outcome.texts:
            self._session.log.put(text)
        if isinstance(step, Declined):
            require_room(self._session.folder.path, step.reason)
            self._narrator.declined(request, step.reason)
        self._journal.record(step, work_s)


def _in_background(piece: Callable[[], Outcome]) -> Future[Outcome]:
    """A pool's threads would hold up the exit after Ctrl-C until their calls return."""
    future: Future[Outcome] = Future()

    def run() -> None:
        try:
            future.set_result(piece())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _no_llm(prompt: Prompt) -> Reply:
    raise AssertionError("built-in work asks no LLM")
