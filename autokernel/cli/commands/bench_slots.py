"""`autokernel bench slots`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


@guarded()
def slots(
    model: Annotated[
        Path | None, typer.Argument(metavar="[MODEL.py]", help="Default: a small transformer.")
    ] = None,
    slots: Annotated[int, typer.Option(min=1, max=512, help="Simulated devices.")] = 64,
    evaluation_seconds: Annotated[
        float, typer.Option(min=0.001, max=600, help="Of one simulated evaluation.")
    ] = 5,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="Of search, for each policy.")] = 60,
    as_json: Json = False,
) -> None:
    """Measure how busy the search keeps many devices, with simulated evaluations."""
    from autokernel.bench.slots import MODEL, Load, measure
    from autokernel.cli.console import make_console, say
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.printing import print_json, print_table

    report = measure((model or MODEL).resolve(), Load(slots, evaluation_seconds, seconds), ConsoleProgress())
    if as_json:
        return print_json(**report.model_dump())
    console = make_console()
    say(
        console,
        f"Simulated evaluations of {evaluation_seconds:g} s on {slots} slots. "
        f"A real search of {report.hotspots} hotspots, {seconds:g} s for each policy, its start included.",
    )
    print_table(
        console,
        ("policy", "busy>", "candidates>", "driver ms each>", "ended because"),
        ((r.policy, f"{r.busy:.1%}", r.candidates, f"{r.driver_ms:.0f}", r.ended) for r in report.policies),
    )
