"""`autokernel sessions`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import REJECTED, guarded
from autokernel.core.errors import SetupError


@guarded()
def sessions(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[DIR]...", help="Only these.")] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Only those unchanged for this long.")
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Delete them. Needs DIR, --older-than or --all.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="With --remove: every listed session.")] = False,
    clear_cache: Annotated[bool, typer.Option("--clear-cache", help="Empty the build cache.")] = False,
    as_json: Json = False,
) -> None:
    """List sessions and the disk that they take, or free it."""
    chosen = bool(paths) or older_than is not None
    if remove and chosen == everything:
        raise SetupError("Say what --remove deletes: either DIR or --older-than DAYS, or --all.")
    from autokernel.cli.views.sessions import show_freed, show_sessions
    from autokernel.pipeline.housekeeping import cache_bytes, free, list_sessions

    if not (remove or clear_cache):
        return show_sessions(list_sessions(paths or (), older_than), cache_bytes(), as_json)
    freed = free(list_sessions(paths or (), older_than) if remove else (), cache=clear_cache)
    show_freed(freed, as_json)
    if freed.kept:
        raise typer.Exit(REJECTED)
