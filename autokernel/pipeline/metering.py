"""Makes a search's LLM calls: under the ceiling on dollars, patiently, and none of them twice."""

import threading
from collections.abc import Mapping

import tenacity

from autokernel.agents.roles import Ask
from autokernel.core.dialogue import OverBudgetError, Prompt, PromptTooLongError, Reply, Role
from autokernel.core.errors import SetupError
from autokernel.core.events import Asked, Replied, Unanswered
from autokernel.core.progress import Progress
from autokernel.core.settings import EXTERNAL
from autokernel.llm.client import Client, LlmError
from autokernel.pipeline.journal import Journal
from autokernel.pipeline.session import Session
from autokernel.pipeline.tasks import reply_path, task_id
from autokernel.search.ledger import OpenRequest
from autokernel.store.disk import require_room

Clients = Mapping[Role, Client]

TRIES = 6
BACK_OFF = tenacity.wait_exponential_jitter(initial=1, max=30)
_LONGEST_PAUSE_S = 300.0  # whatever the server asks for
_POLL_S = 0.2


class StoppedError(Exception):
    """No more calls are made. The request stays open, for a later run."""


class Meter:
    def __init__(self, session: Session, journal: Journal, clients: Clients, progress: Progress) -> None:
        self._session = session
        self._journal = journal
        self._clients = clients
        self._progress = progress
        self._external = session.settings.llm == EXTERNAL
        self._stopped = threading.Event()
        self._closed = False

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self, *, close: bool = False) -> None:
        """Starts no more calls. Replies that are under way are still logged, unless it is closed."""
        with self._journal.lock:
            self._stopped.set()
            self._closed |= close
            self._journal.lock.notify_all()

    def settle_lost_calls(self) -> None:
        """The provider may have billed what was in flight when the last run ended."""
        for work in () if self._external else self._session.ledger.open.values():
            for asked in list(work.asked):
                self._give_up(asked, "the run ended during the call", asked.most_dollars)
                if asked.most_dollars:
                    self._progress.note(
                        f"A call was in flight when the last run ended. It counts as "
                        f"${asked.most_dollars:.4f}, the most that it could cost."
                    )

    def asker(self, work: OpenRequest) -> Ask:
        """For one piece of work, which makes its calls in the same order whenever it is run."""
        stored = work.replies[work.used_replies :]

        def ask(prompt: Prompt) -> Reply:
            if stored and stored[0].role == prompt.role:
                return stored.pop(0).reply
            return self._wait_for_agent(work, prompt) if self._external else self._call(work, prompt)

        return ask

    def _call(self, work: OpenRequest, prompt: Prompt) -> Reply:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(LlmError),
            stop=tenacity.stop_after_attempt(TRIES),
            wait=_pause_s,
            before_sleep=self._tell_of_pause,
            sleep=self._pause,
            reraise=True,
        )
        try:
            return retrying(self._attempt, work, prompt)
        except LlmError as error:
            resume = self._session.folder.command("resume")
            raise SetupError(f"The LLM keeps failing. {error}\nOnce it is back, run: {resume}") from error

    def _attempt(self, work: OpenRequest, prompt: Prompt) -> Reply:
        client = self._clients[prompt.role]
        with self._journal.lock:
            prompt = self._within_budget(client, prompt)
            asked = self._announce(work, prompt, client.most_dollars(prompt))
        try:
            reply = client.ask(prompt)
        except (LlmError, PromptTooLongError, SetupError) as error:
            self._give_up(asked, str(error), error.dollars if isinstance(error, LlmError) else 0.0)
            raise
        self._end(Replied(number=asked.number, role=asked.role, prompt=asked.prompt, reply=reply))
        return reply

    def _within_budget(self, client: Client, prompt: Prompt) -> Prompt:
        """Calls in flight count at their highest cost, so it may have to wait for their real one."""
        ledger, limit = self._session.ledger, self._session.scheduler.limits.dollars
        most = client.most_dollars(prompt)
        while not self.stopped:
            if limit is None or most <= limit - ledger.spent.dollars - ledger.reserved_dollars:
                return prompt
            if not ledger.reserved_dollars:
                left = max(0.0, limit - ledger.spent.dollars)
                if shorter := client.affordable(prompt, left):
                    return shorter
                raise OverBudgetError(
                    f"the next call may cost ${most:.4f}, and ${left:.4f} of --dollars is left"
                )
            self._journal.lock.wait()
        raise StoppedError

    def _wait_for_agent(self, work: OpenRequest, prompt: Prompt) -> Reply:
        with self._journal.lock:
            name = task_id(work)
            path = reply_path(self._session.folder, name)
            if self._closed or (self.stopped and not path.exists()):
                raise StoppedError
            # A task of the last run stands as it was, since someone may be working on it.
            asked = work.asked[0] if work.asked else self._announce(work, prompt, 0.0)
        self._progress.note(
            f"Task {name} waits for the {asked.role}: {self._session.folder.command('task', 'next')}"
        )
        while not path.exists():
            if self._stopped.wait(_POLL_S):
                raise StoppedError
        reply = Reply(text=path.read_text(encoding="utf-8"), dollars=0.0, input_tokens=0, output_tokens=0)
        self._end(Replied(number=asked.number, role=asked.role, prompt=asked.prompt, reply=reply))
        path.unlink()
        return reply

    def _announce(self, work: OpenRequest, prompt: Prompt, most_dollars: float) -> Asked:
        require_room(self._session.folder.path)  # a reply that cannot be stored would be paid for twice
        name = self._session.log.put(prompt.model_dump_json())
        asked = Asked(number=work.request.number, role=prompt.role, prompt=name, most_dollars=most_dollars)
        self._journal.record(asked)
        return asked

    def _give_up(self, asked: Asked, reason: str, dollars: float) -> None:
        self._end(Unanswered(number=asked.number, prompt=asked.prompt, reason=reason, dollars=dollars))

    def _end(self, step: Replied | Unanswered) -> None:
        with self._journal.lock:
            if self._closed:
                raise StoppedError
            self._journal.record(step)

    def _pause(self, seconds: float) -> None:
        self._stopped.wait(seconds)

    def _tell_of_pause(self, state: tenacity.RetryCallState) -> None:
        self._progress.note(f"{_fault(state)} Trying again in {state.upcoming_sleep:.0f} s.")


def _fault(state: tenacity.RetryCallState) -> LlmError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, LlmError)
    return error


def _pause_s(state: tenacity.RetryCallState) -> float:
    return min(_LONGEST_PAUSE_S, max(BACK_OFF(state), _fault(state).retry_after_s or 0.0))
