"""`autokernel bench slots`."""

from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError


@guarded()
def slots() -> None:
    raise SetupError("This command is not in this release.")
