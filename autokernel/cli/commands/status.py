"""`autokernel status`."""

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import guarded


@guarded()
def status(session: SessionPath = None, as_json: Json = False) -> None:
    """Show what a session has spent and found. Works during a run."""
    from autokernel.cli.views.status import show
    from autokernel.pipeline.status import status

    show(status(session), as_json)
