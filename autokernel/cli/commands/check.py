"""`autokernel check`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import REJECTED, guarded


@guarded()
def check(
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE.py", help="Defines Model and get_inputs().")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.py", help="Defines ModelNew.")],
    as_json: Json = False,
) -> None:
    """Put a kernel through the five stages, and time it if it passes."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.check import show
    from autokernel.pipeline.check import check

    evaluation = check(reference, candidate, ConsoleProgress())
    show(evaluation, as_json)
    if not evaluation.accepted:
        raise typer.Exit(REJECTED)
