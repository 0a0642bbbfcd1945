"""`autokernel verify`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import REJECTED, guarded


@guarded()
def verify(
    model: Annotated[Path, typer.Argument(metavar="PATCHED_MODEL.py", help="A model file after git apply.")],
    device: Annotated[str | None, typer.Option(metavar="D", help="Default: as the patch records.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="T", help="Default: as the patch records.")] = None,
    as_json: Json = False,
) -> None:
    """Check a patched model against the original, and race it again."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.race import show
    from autokernel.pipeline.verify import verify

    verdict = verify(model, ConsoleProgress(), device, dtype)
    show(verdict, as_json)
    if not verdict.accepted:
        raise typer.Exit(REJECTED)
