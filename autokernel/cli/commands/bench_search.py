"""`autokernel bench search`."""

from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError


@guarded()
def search() -> None:
    raise SetupError("This command is not in this release.")
