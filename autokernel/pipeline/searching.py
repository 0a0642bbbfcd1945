"""Performs the scheduler's requests, and logs each piece of work as soon as it is done."""

import time

from autokernel.core.dialogue import Prompt, Reply
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.events import Declined, Evaluated, Generated, Proposed, Replied, Step
from autokernel.core.progress import Progress
from autokernel.executor.interface import Executor
from autokernel.llm.client import Client, LlmError
from autokernel.pipeline.session import Session
from autokernel.pipeline.work import Workshop
from autokernel.search.ledger import OpenRequest
from autokernel.store.disk import DiskFullError, mentions_full_disk, require_room

LLM_PAUSES_S = (2.0, 8.0)  # between the tries of one call


class _OverBudgetError(Exception):
    pass


def evaluate(session: Session, executor: Executor, hotspot: str, source: str) -> Evaluation:
    """The harness's verdict on a stored source. A full disk is raised, and never held against it."""
    problem = session.located(session.ledger.fronts[hotspot].hotspot).problem
    for _ in range(2):
        evaluation = executor.evaluate(problem, session.log.get(source)).result()
        if evaluation.accepted:
            break
        require_room(session.folder.path, evaluation.reason)
        if not mentions_full_disk(evaluation.reason):  # else it may have been full a moment ago
            break
    return evaluation


class Search:
    """One process's part of a session's search. It takes up an open request where the last one left it."""

    def __init__(
        self, session: Session, executor: Executor, client: Client | None, progress: Progress
    ) -> None:
        self._session = session
        self._ledger = session.ledger
        self._executor = executor
        self._client = client
        self._progress = progress
        self._workshop = Workshop(session)
        self._clock = time.monotonic()

    def run(self) -> None:
        while True:
            work = next(iter(self._ledger.open.values()), None)
            if work is None:
                request = self._session.scheduler.propose()
                if request is None:
                    return
                self._session.record(request)
            elif work.draft is None:
                self._write(work)
            else:
                self._evaluate(work.request, work.draft)

    def _write(self, work: OpenRequest) -> None:
        try:
            step, texts = self._workshop.next_work(work)(self._ask)
        except _OverBudgetError as error:
            step, texts = Declined(number=work.request.number, cause="dollars", reason=str(error)), ()
        for text in texts:
            self._session.log.put(text)
        if isinstance(step, Declined):
            self._decline(work.request, step)
        else:
            self._record(step)

    def _decline(self, request: Proposed, event: Declined) -> None:
        require_room(self._session.folder.path, event.reason)
        self._record(event)
        self._progress.note(f"{self._label(request)}: {_one_line(event.reason)}")

    def _evaluate(self, request: Proposed, draft: Generated) -> None:
        # A repeated source keeps its verdict: timing it again would only reward luck.
        twins = (c for c in self._ledger.fronts[request.hotspot].candidates if c.draft.source == draft.source)
        evaluation = next((twin.evaluation for twin in twins), None)
        try:
            evaluation = evaluation or evaluate(self._session, self._executor, request.hotspot, draft.source)
        except DiskFullError:
            raise
        except SetupError as error:  # the region's own reference does not run
            return self._decline(request, Declined(number=request.number, cause="failed", reason=str(error)))
        self._record(Evaluated(number=request.number, evaluation=evaluation))
        self._progress.note(f"[{self._ledger.spent.candidates}] {self._label(request)}: {_tell(evaluation)}")

    def _ask(self, prompt: Prompt) -> Reply:
        work, limit = next(iter(self._ledger.open.values())), self._session.scheduler.limits.dollars
        assert work is not None and self._client is not None
        for stored in work.replies:
            if stored.role == prompt.role:
                return stored.reply
        most = self._client.most_dollars(prompt)
        if limit is not None and (left := limit - self._ledger.spent.dollars) < most:
            raise _OverBudgetError(
                f"the next call may cost ${most:.4f}, and ${left:.4f} of --dollars is left"
            )
        name = self._session.log.put(prompt.model_dump_json())
        require_room(self._session.folder.path)  # a reply that cannot be stored would be paid for twice
        reply = self._ask_patiently(self._client, prompt)
        self._record(Replied(number=work.request.number, role=prompt.role, prompt=name, reply=reply))
        return reply

    def _ask_patiently(self, client: Client, prompt: Prompt) -> Reply:
        for pause_s in LLM_PAUSES_S:
            try:
                return client.ask(prompt)
            except LlmError as error:
                self._progress.note(f"{error} Trying again in {pause_s:g} s.")
                time.sleep(pause_s)
        try:
            return client.ask(prompt)
        except LlmError as error:
            raise SetupError(
                f"The LLM keeps failing. {error}\nOnce it is back, run: autokernel resume"
            ) from error

    def _record(self, step: Step) -> None:
        now = time.monotonic()
        self._session.record(step.model_copy(update={"seconds": now - self._clock}))
        self._clock = now

    def _label(self, request: Proposed) -> str:
        coder = "LLM" if request.pair == "llm" else "built-in"
        return f"{self._ledger.fronts[request.hotspot].hotspot.name}, {coder}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _tell(evaluation: Evaluation) -> str:
    if not evaluation.accepted:
        return f"rejected at {evaluation.stage}: {_one_line(evaluation.reason)}"
    if evaluation.timing is None:
        return "correct, untimed"
    return f"correct, {evaluation.timing.candidate_ms:.3g} ms, {evaluation.timing.speedup:.3g}x eager"
