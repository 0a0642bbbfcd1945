"""`autokernel bench agents`."""

from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded

if TYPE_CHECKING:
    from autokernel.core.race import RaceResult


@guarded()
def agents(
    sessions: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Sessions that ran with --llm.")],
    rounds: Annotated[
        int, typer.Option(min=1, help="The LLM's candidates that count, for each hotspot.")
    ] = 6,
    as_json: Json = False,
) -> None:
    """Race the LLM's best kernels against the built-in coder's and torch.compile."""
    from autokernel.bench.agents import bench_agents
    from autokernel.cli.console import make_console, say
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.printing import print_json, print_table

    report = bench_agents(sessions, rounds, ConsoleProgress())
    if as_json:
        return print_json(**report.model_dump())
    console = make_console()
    print_table(
        console,
        (
            "Problem",
            "Correct>",
            "LLM ms>",
            "Built-in ms>",
            "torch.compile ms>",
            "Eager ms>",
            "Over the best of them>",
        ),
        ((each.name, f"{each.correct}/{each.rounds}", *_figures(each.race)) for each in report.hotspots),
    )
    say(
        console,
        f"Geometric mean: {report.geometric_mean:.2f}x. Intervals are 95%. No kernel counts as 1.",
    )


def _figures(race: "RaceResult | None") -> list[str]:
    if race is None:
        return ["-"] * 5

    def least(prefix: str) -> str:
        times = [median(samples) for name, samples in race.samples_ms.items() if name.startswith(prefix)]
        return f"{min(times):.3g}" if times else "-"

    low, high = race.interval
    speedup = f"{race.speedup:.2f}x ({low:.2f}-{high:.2f})"
    return [f"{race.optimized_ms:.3g}", least("built-in"), least("torch.compile"), least("eager"), speedup]
