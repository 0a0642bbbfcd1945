"""Hands tasks to Ray, which schedules and retries them, and watches that they get somewhere."""

import contextlib
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, TaskUnschedulableError

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.progress import Progress
from autokernel.executor import node
from autokernel.executor.cluster import NODE_ID, Node, Nodes, last_line

PATIENCE = "AUTOKERNEL_RAY_WAIT_SECONDS"
_PATIENCE_S = 60
_QUIET_S = 10  # starting a worker process may take this long
_POLL_S = 0.5
_ATTEMPTS = 2


class WorkerLostError(MachineError):
    """Both attempts at a task lost their worker."""


class Demand(NamedTuple):
    cpus: int
    gpus: int
    fits: Callable[[Node], bool]
    words: str
    variables: Mapping[str, str]


@dataclass
class _Ticket:
    starts: list[str] = field(default_factory=list)  # the node of each attempt
    messages: deque[tuple[str, str]] = field(default_factory=deque)


def patience_s() -> float:
    text = os.environ.get(PATIENCE) or str(_PATIENCE_S)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise SetupError(f"{PATIENCE} is {text!r}. Set it to a number of seconds, or to inf.")


class Dispatcher:
    """Any number of threads may each wait for one task."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._patience_s = patience_s()
        self._mailbox = _open_mailbox()
        self.nodes = Nodes(progress)
        self._perform = ray.remote(max_retries=_ATTEMPTS - 1, max_calls=0)(node.perform)
        self._numbers = itertools.count()
        self._tickets: dict[int, _Ticket] = {}
        self._stored: dict[Path, list[Any]] = {}
        self._storing, self._polling = threading.Lock(), threading.Lock()
        self._polled = self._last_busy = self._told = -math.inf
        self.closed = threading.Event()

    def perform(
        self, demand: Demand, work: Callable[..., Any], *arguments: Any, files: Collection[Path] = ()
    ) -> Any:
        """The result of `work` on a fitting node, where `files` are at hand."""
        with self._storing:  # once for the whole run; Ray then copies each to a node when it is first needed
            self._stored |= {path: node.put_file(path) for path in files if path not in self._stored}
        number, since = next(self._numbers), time.monotonic()
        ticket = self._tickets[number] = _Ticket()
        counts = {path: len(self._stored[path]) for path in files}
        parcel = node.Parcel(number, self._mailbox, demand.variables, counts)
        parts = [part for path in counts for part in self._stored[path]]
        task, offered = None, set[str]()
        try:
            with _Steps(self._progress) as steps:
                while True:
                    fitting = {found.id for found in self.nodes.alive if demand.fits(found)}
                    if offered.isdisjoint(fitting) and fitting:  # at first, and once all of those have gone
                        _cancel(task)
                        offered = fitting
                        task = self._perform.options(
                            name=f"autokernel.{work.__name__}",
                            num_cpus=demand.cpus,
                            num_gpus=demand.gpus,
                            label_selector={NODE_ID: f"in({','.join(sorted(fitting))})"},
                        ).remote(parcel, work, arguments, *parts)
                    finished = ray.wait([task], timeout=_POLL_S)[0] if task else self.closed.wait(_POLL_S)
                    self._poll(now=bool(finished) and work is node.run_job)
                    steps.show(ticket.messages)
                    if finished:
                        with contextlib.suppress(TaskUnschedulableError):
                            return _result(task)
                        task, offered = None, set()
                    # Ray does not count the tasks that it kills for memory.
                    if len(ticket.starts) > _ATTEMPTS:
                        raise WorkerLostError("its worker was lost or ran out of memory")
                    self._mind_the_wait(demand.words, since)
        except BaseException:
            _cancel(task)
            raise
        finally:
            del self._tickets[number]

    def await_nodes(self, found: Callable[[], object], words: str) -> None:
        since = time.monotonic()
        while not found():
            self.closed.wait(_POLL_S)
            self._poll()
            self._mind_the_wait(words, since)

    def _mind_the_wait(self, words: str, since: float) -> None:
        """Time counts only while none of this run's tasks is running."""
        waited = time.monotonic() - max(since, self._last_busy)
        with self._polling:
            if waited > min(_QUIET_S, self._patience_s / 2) and self._told < max(since, self._last_busy):
                self._told = time.monotonic()
                self._progress.note(
                    f"Waiting for a Ray worker with {words}, for up to {self._patience_s:g} s."
                )
        if waited > self._patience_s:
            raise MachineError(
                f"No Ray worker with {words} was free for {self._patience_s:g} s. Add one with `ray start`, "
                f"raise {PATIENCE}, or leave --ray out."
            )

    def _poll(self, *, now: bool = False) -> None:
        if self.closed.is_set():
            raise MachineError("The executor has been closed.")
        with self._polling:
            if not now and time.monotonic() - self._polled < _POLL_S:
                return
            try:
                self.nodes.refresh()
                messages = ray.get(self._mailbox.take.remote())
            except (RayError, ConnectionError) as error:
                raise MachineError(f"The Ray cluster is lost: {last_line(error)}") from error
            for number, kind, text in messages:
                if kind == "start":
                    self._last_busy = time.monotonic()
                if ticket := self._tickets.get(number):
                    if kind == "start":
                        if ticket.starts:
                            self._progress.note("A Ray worker was lost. Its work starts again.")
                        ticket.starts.append(text)
                    ticket.messages.append((kind, text))
            self._polled = time.monotonic()
            alive = {found.id for found in self.nodes.alive}
            if any(ticket.starts and ticket.starts[-1] in alive for ticket in list(self._tickets.values())):
                self._last_busy = self._polled


class _Steps(contextlib.ExitStack):
    """Shows a task's progress as if it ran here."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._open: list[contextlib.ExitStack] = []

    def show(self, messages: deque[tuple[str, str]]) -> None:
        while messages:
            match messages.popleft():
                case ("note", text):
                    self._progress.note(text)
                case ("step", title):
                    self._open.append(self.enter_context(contextlib.ExitStack()))
                    self._open[-1].enter_context(self._progress.step(title))
                case ("done", _) if self._open:
                    self._open.pop().close()


def _open_mailbox() -> Any:
    """An actor on the head. Ray's own queue is asynchronous, and may reorder a sender's messages."""

    class Mailbox:  # an inner class travels whole, so the head imports nothing
        def __init__(self) -> None:
            self._messages: list[object] = []

        def put(self, message: object) -> None:
            self._messages.append(message)

        def take(self) -> list[object]:
            taken, self._messages = self._messages, []
            return taken

    on_the_head: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
    return on_the_head(Mailbox).remote()


def _result(task: Any) -> Any:
    try:
        result = ray.get(task)
    except TaskUnschedulableError:
        raise
    except RayTaskError as error:
        raise MachineError(f"A Ray task failed: {last_line(error)}") from error
    except (
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.OutOfMemoryError,
    ) as error:
        raise WorkerLostError(f"Ray reports a {type(error).__name__}") from error
    except RayError as error:
        raise MachineError(f"Ray failed: {last_line(error)}") from error
    if isinstance(result, Exception):
        raise result
    return result


def _cancel(task: Any) -> None:
    if task is not None and ray.is_initialized():
        ray.cancel(task, force=True)
