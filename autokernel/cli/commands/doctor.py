"""`autokernel doctor`."""

from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError


@guarded()
def doctor() -> None:
    raise SetupError("This command is not in this release.")
