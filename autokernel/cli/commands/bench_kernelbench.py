"""`autokernel bench kernelbench`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded

_CANDIDATES = 3  # not minutes: the checks of one large kernel can take them all, and leave the rest unwritten


@guarded()
def kernelbench(
    checkout: Annotated[Path, typer.Argument(metavar="PATH", help="A checkout of KernelBench.")],
    level: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Repeatable. Default: 1 and 2.")
    ] = None,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Problems of each level.")] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="Chooses the sample.")] = 0,
    candidates: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help=f"For each problem. Default: {_CANDIDATES}, or no limit with --minutes."
        ),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(min=0.01, metavar="M", help="Of search for each problem.")
    ] = None,
    largest_mb: Annotated[
        float | None,
        typer.Option(min=0.001, metavar="MB", help="A problem with a larger tensor counts as a loss, unrun."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")] = "auto",
    folder: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps finished work, so that a stopped run goes on.")
    ] = Path("autokernel-bench-kernelbench"),
    as_json: Json = False,
) -> None:
    """Optimize KernelBench's problems, and report fast_p against eager and torch.compile."""
    from autokernel.bench.kernelbench import THRESHOLDS, Plan, bench_kernelbench
    from autokernel.cli.console import make_console, say
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.printing import print_json, print_table
    from autokernel.core.events import Budget

    budget = Budget(minutes=minutes, candidates=candidates or (None if minutes else _CANDIDATES))
    plan = Plan(
        levels=tuple(level or (1, 2)),
        sample=sample,
        seed=seed,
        budget=budget,
        device=device,
        largest_mb=largest_mb,
    )
    report = bench_kernelbench(checkout, plan, folder, ConsoleProgress())
    if as_json:
        return print_json(**report.model_dump(mode="json"))
    console = make_console()
    say(console, f"KernelBench {report.version}", "bold")
    print_table(
        console,
        ("Level", "Problems>", "Against", "fast_0>", *(f"fast_{p:g}>" for p in THRESHOLDS)),
        (
            (
                *(each.level, f"{len(each.problems)} of {each.available}", rival),
                *(f"{share:.0%}" for share in (each.fast_0, *shares.values())),
            )
            for each in report.levels
            for rival, shares in (
                ("eager", each.fast_p_over_eager),
                ("torch.compile", each.fast_p_over_compile),
            )
        ),
    )
    say(console, "A problem counts for fast_p if it passed its check and its 95% interval lies above p.")
    print_table(
        console,
        ("Level", "Ending", "Problems>"),
        ((each.level, ending, count) for each in report.levels for ending, count in each.endings.items()),
    )
