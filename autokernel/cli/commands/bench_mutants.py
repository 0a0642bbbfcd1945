"""`autokernel bench mutants`."""

from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


@guarded()
def mutants(
    each: Annotated[int, typer.Option(min=0, metavar="N", help="Mutants of each kernel.")] = 9,
    family: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this family of kernels. Repeatable.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="Chooses the mutants.")] = 0,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Kernels examined at a time.")] = 2,
    turnaround: Annotated[bool, typer.Option(help="Also time the harness on typical C++ kernels.")] = True,
    as_json: Json = False,
) -> None:
    """Plant faults in generated kernels, and count those that the harness rejects."""
    from autokernel.backends import require
    from autokernel.bench.mutants import run
    from autokernel.bench.mutants.summary import summarise
    from autokernel.cli.console import make_console, say
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.mutants import show

    subjects = run.subjects(family or [])
    require("cpp")
    require("triton")
    seconds: dict[str, float] = {}
    if turnaround:
        with ConsoleProgress().step("Timing the harness"):
            seconds = run.turnaround_s(family or [])
    outcomes, console = [], make_console(stderr=True)
    for number, found in enumerate(run.outcomes(subjects if each else [], each, seed, jobs), 1):
        outcomes += found
        say(console, f"{number} of {len(subjects)}: {found[0].subject}, {len(found) - 1} mutants")
    show(summarise(outcomes, seconds), as_json)
