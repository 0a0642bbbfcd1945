"""What a session has spent and found."""

from dataclasses import asdict
from typing import Literal

from autokernel.cli.console import make_console, say
from autokernel.cli.views.archive import print_archives
from autokernel.cli.views.printing import print_json, print_table
from autokernel.cli.views.race import print_race, race_json
from autokernel.pipeline.status import Status
from autokernel.store.folder import SessionFolder

Archives = Literal["busiest", "all"]


def show(report: Status, as_json: bool, archives: Archives | None = None) -> None:
    if as_json:
        return print_json(
            state=report.state,
            spent=asdict(report.spent),
            hotspots=[hotspot.model_dump() for hotspot in report.hotspots],
            result=race_json(report.race),
            outcome=report.outcome,
            session=str(report.session),
        )
    console, spent = make_console(), report.spent
    say(console, f"Session {report.session} ({report.state})", "bold")
    say(console, f"Model: {report.model}")
    cost = f"${spent.dollars:.4f}" if report.cost_known else "cost not tracked"
    say(console, f"Spent: {spent.minutes:.1f} minutes of search, {spent.candidates} candidates, {cost}")
    print_table(
        console,
        ("Hotspot", "Grain", "Share>", "Calls>", "Tried>", "Correct>", "Cells>", "Vs eager>", "Moved on"),
        (
            (
                *(h.name, h.grain, f"{h.share:.1%}", h.calls, h.candidates, h.correct, h.cells),
                "-" if h.best_speedup is None else f"{h.best_speedup:.3g}x",
                " ".join((h.done or "").split())[:80],
            )
            for h in report.hotspots
        ),
    )
    if archives:
        print_archives(console, report.hotspots, everything=archives == "all")
    print_race(console, report.race)
    say(console, report.outcome, "bold")
    if command := _next_command(report):
        say(console, f"Next: {command}")


def _next_command(report: Status) -> str | None:
    command = SessionFolder(report.session).command
    if report.state == "running":
        return None
    if report.state == "stopped":
        return command("resume")
    if report.race and report.race.won:
        return f"{command('export')} --patch fast.patch"
    return f"{command('resume')} --minutes 5" if report.hotspots else None
