"""`autokernel doctor`."""

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import BAD_SETUP, guarded

_STYLES = {"ok": None, "missing": "yellow", "broken": "red"}


@guarded()
def doctor(as_json: Json = False) -> None:
    """Check compilers, GPU, ncu rights, containment and keys. Exits 0 if a run on the CPU can work."""
    from autokernel.cli.console import make_console, say
    from autokernel.cli.views.printing import print_json
    from autokernel.pipeline.doctor import examine_machine

    checkup = examine_machine()
    if as_json:
        print_json(**checkup.model_dump())
    else:
        console = make_console()
        for check in checkup.checks:
            say(console, f"{check.state:9}{check.name:16}{check.detail}", _STYLES[check.state])
            if check.fix:
                say(console, f"{'':25}{check.fix}")
        verdict = "can work." if checkup.ok else "cannot work until what is broken is mended."
        say(console, f"\nA run on the CPU {verdict}")
    if not checkup.ok:
        raise typer.Exit(BAD_SETUP)
