"""`autokernel bench mutants`."""

from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError


@guarded()
def mutants() -> None:
    raise SetupError("This command is not in this release.")
