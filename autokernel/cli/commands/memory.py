"""`autokernel memory`."""

from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded

Clear = Annotated[bool, typer.Option("--clear", help="Forget everything. Sessions stay as they are.")]


@guarded()
def memory(clear: Clear = False, as_json: Json = False) -> None:
    """List or clear the winners and lessons that are kept across sessions."""
    from autokernel.cli.views.memory import show
    from autokernel.store import memory as library

    if clear:
        library.clear()
    show(library.library_path(), library.memories(), as_json)
