"""`autokernel task`: be the coder and the judge of a run with --llm external."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import REJECTED, guarded


@guarded()
def next_task(
    session: SessionPath = None,
    wait: Annotated[float, typer.Option(metavar="S", help="Seconds to wait for a task.")] = 100,
    known: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Leave out the system prompt with this id.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the next prompt to answer. Exits 1 if there is none, and says whether one may still come."""
    from autokernel.cli.views.task import show
    from autokernel.pipeline import tasks

    found = tasks.next_task(session, wait, frozenset(known or ()))
    show(found, as_json)
    if found.task is None:
        raise typer.Exit(REJECTED)


@guarded()
def submit(
    task: Annotated[str, typer.Option("--id", metavar="ID", help="The task that is answered.")],
    session: SessionPath = None,
    file: Annotated[Path | None, typer.Option(metavar="REPLY", help="The reply. Default: stdin.")] = None,
    as_json: Json = False,
) -> None:
    """Answer a task, as its prompt asks."""
    import sys

    from autokernel.cli.views.task import show_receipt
    from autokernel.core.text import decode
    from autokernel.pipeline import tasks

    text = decode(file.read_bytes(), str(file)) if file else decode(sys.stdin.buffer.read(), "The reply")
    show_receipt(task, tasks.submit(session, task, text), as_json)
