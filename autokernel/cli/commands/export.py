"""`autokernel export`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import REJECTED, guarded


@guarded()
def export(
    session: SessionPath = None,
    patch: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a patch for git apply.")] = None,
    into: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write only the kernel folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write out a session's result, if it won its race."""
    from autokernel.cli.views.export import show
    from autokernel.pipeline.export import export

    exported = export(session, patch=patch, into=into)
    show(exported, as_json)
    if exported.written is None:
        raise typer.Exit(REJECTED)
