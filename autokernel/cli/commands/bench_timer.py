"""`autokernel bench timer`."""

import enum
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


class Load(enum.StrEnum):
    idle = "idle"
    busy = "busy"
    both = "both"


@guarded()
def timer(
    races: Annotated[int, typer.Option(min=0, metavar="N", help="Races of a kernel against itself.")] = 200,
    gains: Annotated[int, typer.Option(min=0, metavar="N", help="Races with a real gain of 10%.")] = 100,
    load: Annotated[Load, typer.Option(help="Whether another process keeps a core busy.")] = Load.both,
    ranking: Annotated[
        int, typer.Option(min=0, metavar="N", help="Timings of one region's kernel, to show their spread.")
    ] = 20,
    as_json: Json = False,
) -> None:
    """Count the timer's false wins, and the real gains that it finds. A race takes about a second."""
    from autokernel.backends import require
    from autokernel.bench import timer as bench
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.bench_timer import show

    require("cpp")
    progress, found, spread = ConsoleProgress(), [], None
    for busy in {Load.idle: [False], Load.busy: [True], Load.both: [False, True]}[load]:
        for gain, count in ((False, races), (True, gains)):
            title = f"{count} races with {'a' if gain else 'no'} real gain, {'busy' if busy else 'idle'}"
            if count:
                with progress.step(title):
                    found.append(bench.series(count, gain=gain, busy=busy))
    if ranking > 1:
        with progress.step(f"{ranking} timings of one region"):
            spread = bench.ranking(ranking)
    show(found, spread, as_json)
