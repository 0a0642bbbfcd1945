"""`autokernel status`."""

from typing import Annotated

import typer

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import guarded

All = Annotated[
    bool, typer.Option("--all", help="Show the whole archive, lineage and tree of every hotspot.")
]


@guarded()
def status(session: SessionPath = None, everything: All = False, as_json: Json = False) -> None:
    """Show what a session has spent and found. Works during a run."""
    from autokernel.cli.views.status import show
    from autokernel.pipeline.status import status

    show(status(session), as_json, "all" if everything else "busiest")
