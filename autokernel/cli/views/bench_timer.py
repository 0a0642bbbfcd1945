"""How often the timer called a win."""

from collections.abc import Sequence

from autokernel.bench.timer import Ranking, Series
from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table


def show(series: Sequence[Series], ranking: Ranking | None, as_json: bool) -> None:
    if as_json:
        print_json(series=[each.model_dump() for each in series], ranking=ranking and ranking.model_dump())
        return
    console = make_console()
    print_table(
        console,
        (
            "Truth",
            "Machine",
            "Races>",
            "Wins>",
            "Aim>",
            "Median>",
            "Truth in interval>",
            "Flagged>",
            "s/race>",
        ),
        (
            (
                f"{each.truth:.2f}x",
                "a core busy" if each.busy else "idle",
                each.races,
                f"{each.wins / each.races:.1%}",
                "5% at most" if each.truth == 1 else "90% at least",
                f"{each.median_speedup:.3f}x",
                f"{each.covered / each.races:.1%}",
                each.flagged,
                f"{each.median_seconds:.2f}",
            )
            for each in series
        ),
    )
    if ranking:
        say(
            console,
            f"In {ranking.races} timings, a kernel's speedup spread by {ranking.against_eager:.1%}, "
            f"and its standing, by which a search ranks, by {ranking.against_leader:.1%}.",
        )
