"""`autokernel export`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json, RayAddress, SessionPath
from autokernel.cli.exits import REJECTED, guarded
from autokernel.core.errors import SetupError


@guarded()
def export(
    session: SessionPath = None,
    patch: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a patch for git apply.")] = None,
    into: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write only the kernel folder.")] = None,
    traces: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the prompts, replies and rewards as JSON Lines."),
    ] = None,
    elite: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Use this elite at its hotspot, after a new race.")
    ] = None,
    ray: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Write out a session's result, if it won its race."""
    if [patch, into, traces].count(None) != 2:
        raise SetupError("Give either --patch FILE or --into FOLDER, or --traces FILE.")
    if elite and traces:
        raise SetupError("--elite chooses the kernels of --patch or --into. Leave it out with --traces.")
    from autokernel.cli.views.export import show
    from autokernel.pipeline.export import export, export_traces

    if elite:
        from autokernel.cli.progress import ConsoleProgress
        from autokernel.executor.opening import open_executor
        from autokernel.pipeline.alternative import export_elites

        progress = ConsoleProgress()
        with open_executor(ray, progress) as executor:
            exported = export_elites(session, elite, patch, into, executor, progress)
    else:
        exported = export_traces(session, traces) if traces else export(session, patch=patch, into=into)
    show(exported, as_json)
    if exported.written is None:
        raise typer.Exit(REJECTED)
