"""The tools that `autokernel mcp` serves."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from autokernel.core.errors import SetupError
from autokernel.core.settings import EXTERNAL
from autokernel.pipeline import tasks
from autokernel.pipeline.command import command_line
from autokernel.store.folder import SessionFolder

_POLL_S = 0.2
_SHOWN_LINES = 8

server = MCPServer(
    "autokernel",
    instructions="Makes a PyTorch model faster, with you as the coder and the judge of its kernels. "
    "Call optimize, then next_task and submit in turn until next_task's state is finished, then export. "
    "Every kernel is checked and timed by autokernel's harness.",
)
_runs: dict[Path, subprocess.Popen[bytes]] = {}


@server.tool()
def optimize(
    model: str,
    session: str | None = None,
    minutes: float | None = None,
    candidates: int | None = None,
    backend: str | None = None,
    region: str | None = None,
    start_from: str | None = None,
) -> dict[str, str]:
    """Start a run on a file that defines Model and get_inputs(). Returns the session's folder."""
    with _told():
        folder = SessionFolder.make(_path(session), Path(model))
    command = command_line(
        "optimize",
        model,
        session=folder.path,
        llm=EXTERNAL,
        minutes=minutes,
        candidates=candidates,
        backend=backend,
        region=region,
        start_from=start_from,
    )
    return _start(folder, command)


@server.tool()
def resume(
    session: str | None = None, minutes: float | None = None, candidates: int | None = None
) -> dict[str, str]:
    """Go on with a session, by default the latest. The budgets are added."""
    with _told():
        folder = SessionFolder.find(_path(session))
    return _start(folder, command_line("resume", str(folder.path), minutes=minutes, candidates=candidates))


@server.tool()
def next_task(session: str | None = None, wait_s: float = 45, known: list[str] | None = None) -> tasks.Next:
    """The next prompt to answer. If the state is waiting, ask again. `known`: system_ids you have read."""
    with _told(session):
        found = tasks.next_task(_path(session), wait_s, frozenset(known or ()))
        if found.state == "stopped":
            _raise_if_failed(SessionFolder.find(_path(session)))
        return found


@server.tool()
def submit(task_id: str, reply: str, session: str | None = None) -> str:
    """Answer a task with the whole reply that its prompt asks for."""
    with _told(session):
        return tasks.submit(_path(session), task_id, reply)


@server.tool()
def status(session: str | None = None) -> dict[str, Any]:
    """What the session has spent and found."""
    return _report("status", session)


@server.tool()
def export(patch: str, session: str | None = None) -> dict[str, Any]:
    """Write the result to the file `patch`, for git apply, if it beat torch.compile."""
    return _report("export", session, patch=patch)


def _report(command: str, session: str | None, **flags: str) -> dict[str, Any]:
    arguments = command_line(command, session, json=True, **flags)
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not done.stdout:
        raise ToolError(done.stderr)
    return json.loads(done.stdout)


def _path(session: str | None) -> Path | None:
    return Path(session) if session else None


def _start(folder: SessionFolder, command: list[str]) -> dict[str, str]:
    """The run outlives this server, and ends with its budgets."""
    if folder.has_writer():
        raise ToolError(f"The session {folder.path} is running already.")
    with folder.output_path.open("wb") as output:
        run = _runs[folder.path] = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    while run.poll() is None and b"Budget:" not in folder.output_path.read_bytes():
        time.sleep(_POLL_S)
    _raise_if_failed(folder)
    return {"session": str(folder.path), "output": folder.output_path.read_text(errors="replace")}


def _raise_if_failed(folder: SessionFolder) -> None:
    run = _runs.get(folder.path)
    if run and not folder.has_writer() and run.wait():
        lines = folder.output_path.read_text(errors="replace").splitlines()
        raise ToolError("\n".join(lines[-_SHOWN_LINES:]))


@contextmanager
def _told(session: str | None = None) -> Iterator[None]:
    """The SDK hides any other exception's text. A run that fails on its model file leaves no session."""
    try:
        yield
    except (SetupError, OSError) as error:
        if session:
            _raise_if_failed(SessionFolder(Path(session).resolve()))
        raise ToolError(str(error)) from error
