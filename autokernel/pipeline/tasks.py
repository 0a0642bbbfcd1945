"""Hands a session's prompts to a coding agent or a person, and takes their replies. Imports no torch.

The tasks are the log's unanswered prompts. A reply waits in a file until the session's one writer logs it.
"""

import contextlib
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Literal

from autokernel.core.dialogue import Prompt, Role
from autokernel.core.errors import SetupError
from autokernel.core.record import Record, digest
from autokernel.core.settings import EXTERNAL
from autokernel.pipeline.outcome import outcome
from autokernel.pipeline.session import Session, read_session
from autokernel.search.ledger import OpenRequest
from autokernel.store.folder import SessionFolder

LONGEST_REPLY = 1_000_000  # characters
_POLL_S = 0.2
_START_UP_S = 15.0  # a run that was only just started has no folder yet


class Task(Record):
    id: str
    role: Role
    hotspot: str
    system_id: str
    system: str | None  # None if the caller knows it already
    prompt: str


class Next(Record):
    state: Literal["task", "waiting", "stopped", "finished"]
    task: Task | None = None
    message: str


def task_id(work: OpenRequest) -> str:
    return f"{work.request.number}.{len(work.replies) + 1}"


def reply_path(folder: SessionFolder, task: str) -> Path:
    return folder.tasks_path / f"{task}.reply"


def next_task(path: Path | None, wait_s: float, known: frozenset[str] = frozenset()) -> Next:
    """A task that no one has taken, or else the oldest. It leaves out a system prompt with a `known` id."""
    if not 0 <= wait_s < math.inf:
        raise SetupError(f"--wait must be a finite number of seconds, zero or more, not {wait_s}.")
    start = time.monotonic()
    while path and not _has_started(path) and time.monotonic() < start + min(wait_s, _START_UP_S):
        time.sleep(_POLL_S)
    folder = SessionFolder.find(path)
    while True:
        seen = folder.log_path.stat().st_mtime_ns
        found = _look(folder, known)
        # Replaying the log at every poll would take the processor from whatever is being timed.
        while found.state == "waiting" and folder.log_path.stat().st_mtime_ns == seen and folder.has_writer():
            if time.monotonic() >= start + wait_s:
                break
            time.sleep(_POLL_S)
        if found.state != "waiting" or time.monotonic() >= start + wait_s:
            return found


def submit(path: Path | None, task: str, text: str) -> str:
    """Stores the reply, also while the run is stopped. Returns what happens to it."""
    if not text.strip():
        raise SetupError("The reply is empty. Give a file that holds it, or pipe it in.")
    if len(text) > LONGEST_REPLY:
        raise SetupError(f"The reply has {len(text):,} characters. The limit is {LONGEST_REPLY:,}.")
    with read_session(path) as session:
        folder, waiting = session.folder, _waiting(session)
    if task not in waiting:
        others = f"These wait: {', '.join(waiting)}." if waiting else "None waits."
        raise SetupError(f"The task {task!r} does not wait for a reply. {others}")
    folder.tasks_path.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace", dir=folder.tasks_path) as draft:
        draft.write(text)
        draft.flush()
        try:
            os.link(draft.name, reply_path(folder, task))  # whole or not at all, and only the first
        except FileExistsError:
            raise SetupError(f"The task {task} has a reply already.") from None
    _claim_path(folder, task).unlink(missing_ok=True)
    if folder.has_writer():
        return f"The reply to {task} is stored. For the next task: {folder.command('task', 'next')}"
    return f"The reply to {task} is stored. It is used when the run goes on: {folder.command('resume')}"


def _has_started(path: Path) -> bool:
    with contextlib.suppress(SetupError), read_session(path):
        return True
    return False


def _look(folder: SessionFolder, known: frozenset[str]) -> Next:
    running = folder.has_writer()
    with read_session(folder.path) as session:
        waiting = _waiting(session)
        if not running:
            if session.finished:
                return Next(state="finished", message=f"The session has finished. {outcome(session)}")
            return Next(state="stopped", message=f"The run has stopped. To go on: {folder.command('resume')}")
        if not waiting:
            return Next(state="waiting", message="No task waits yet. The run goes on: ask again.")
        name = next((name for name in waiting if _claim(folder, name)), next(iter(waiting)))
        work = waiting[name]
        prompt = Prompt.model_validate_json(session.log.get(work.asked[0].prompt))
    system_id = digest(prompt.system)[:8]
    task = Task(
        id=name,
        role=prompt.role,
        hotspot=work.request.hotspot,
        system_id=system_id,
        system=None if system_id in known else prompt.system,
        prompt=prompt.user,
    )
    command = f"{folder.command('task', 'submit')} --id {name} --file REPLY"
    return Next(state="task", task=task, message=f"Answer as the prompt asks, with: {command}")


def _waiting(session: Session) -> dict[str, OpenRequest]:
    if session.settings.llm != EXTERNAL:
        raise SetupError(f"The session in {session.folder.path} has no tasks. Start one with --llm external.")
    asked = {task_id(work): work for work in session.ledger.open.values() if work.asked}
    return {name: work for name, work in asked.items() if not reply_path(session.folder, name).exists()}


def _claim_path(folder: SessionFolder, task: str) -> Path:
    return folder.tasks_path / f"{task}.taken"


def _claim(folder: SessionFolder, task: str) -> bool:
    folder.tasks_path.mkdir(exist_ok=True)
    try:
        _claim_path(folder, task).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
