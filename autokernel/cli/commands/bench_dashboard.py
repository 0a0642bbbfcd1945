"""`autokernel bench dashboard`."""

from typing import Annotated

import typer

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import guarded


@guarded()
def open_dashboard(
    session: SessionPath = None,
    candidates: Annotated[int, typer.Option(min=1, max=100_000, help="Grow a copy to so many.")] = 10_000,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Times to open it.")] = 5,
    as_json: Json = False,
) -> None:
    """Time how long the dashboard takes to open a long session in Chromium."""
    from autokernel.bench.dashboard import measure
    from autokernel.cli.console import make_console, say
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.printing import print_json, print_table

    found = measure(session, candidates, repeats, ConsoleProgress())
    if as_json:
        return print_json(**found.model_dump())
    console, (least, most) = make_console(), found.range_s
    say(console, f"{found.candidates:,} candidates at {found.hotspots} hotspots, opened {repeats} times.")
    steps = {
        f"From the command's start to the painted overview ({least:.2f} to {most:.2f})": found.opens_s,
        "  of which until it prints its address": found.listens_s,
        "On to the hotspot with the most candidates": found.hotspot_s,
        "On to a candidate": found.candidate_s,
    }
    print_table(console, ("Step", "Median s>"), ((step, f"{seconds:.2f}") for step, seconds in steps.items()))
