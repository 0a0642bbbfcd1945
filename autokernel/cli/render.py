"""Results on stdout, for a person or as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING, Any

from autokernel.cli.console import make_console, plain, say
from autokernel.core.evaluation import Evaluation, ModelVerdict, RaceResult
from autokernel.core.profile import Profile
from autokernel.pipeline.status import Status, tell_verdict
from autokernel.store.folder import SessionFolder

if TYPE_CHECKING:
    from rich.console import Console

    from autokernel.pipeline.export import Export

_RESULT_KEYS = {"eager_ms", "compile_ms", "optimized_ms", "speedup", "interval"}
_SHOWN_SOURCE_LINES = 3


def status(report: Status, as_json: bool) -> None:
    if as_json:
        return _print_json(
            state=report.state,
            spent=asdict(report.spent),
            hotspots=[hotspot.model_dump() for hotspot in report.hotspots],
            result=_result(report.race),
            outcome=report.outcome,
            session=str(report.session),
        )
    console, spent = make_console(), report.spent
    say(console, f"Session {report.session} ({report.state})", "bold")
    say(console, f"Model: {report.model}")
    cost = f"${spent.dollars:.4f}" if report.cost_known else "cost not tracked"
    say(console, f"Spent: {spent.minutes:.1f} minutes of search, {spent.candidates} candidates, {cost}")
    _print_table(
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
    _print_race(console, report.race)
    say(console, report.outcome, "bold")
    if command := _next_command(report):
        say(console, f"Next: {command}")


def export(exported: "Export", as_json: bool) -> None:
    if as_json:
        written = exported.written and str(exported.written)
        return _print_json(written=written, result=_result(exported.race), outcome=exported.outcome)
    console = make_console()
    if exported.written is None:
        return say(console, f"Nothing to export. {exported.outcome}")
    say(console, exported.outcome)
    say(console, f"Wrote {exported.written}")
    say(console, f"Next: {exported.next_step}")


def profile(report: Profile, as_json: bool) -> None:
    if as_json:
        return _print_json(
            **report.model_dump(include={"hardware", "ceilings", "dtype", "eager_ms", "notes"}),
            hotspots=[
                h.model_dump(exclude={"occurrences", "problem"}) | {"amdahl_speedup": h.amdahl_speedup}
                for h in report.hotspots
            ],
        )
    console, hardware, ceilings = make_console(), report.hardware, report.ceilings
    say(console, f"Eager: {report.eager_ms:.4g} ms in {report.dtype}", "bold")
    say(console, f"Hardware: {hardware.name} ({hardware.vector_isa}, {hardware.threads} threads)")
    say(
        console,
        f"Measured ceilings: {ceilings.flops_per_s / 1e9:.0f} GFLOP/s, "
        f"memory {ceilings.memory_bytes_per_s / 1e9:.0f} GB/s, "
        f"cache {ceilings.cache_bytes_per_s / 1e9:.0f} GB/s",
    )
    _print_table(
        console,
        ("#>", "Hotspot", "Grain", "Share>", "Calls>", "Eager ms>", "Floor ms>", "Bound", "Amdahl>"),
        (
            (
                *(rank, h.name, h.grain, f"{h.share:.1%}", h.calls),
                *(f"{h.eager_ms:.3g}", f"{h.floor_ms:.3g}", h.bound, f"{h.amdahl_speedup:.2f}x"),
            )
            for rank, h in enumerate(report.hotspots, start=1)
        ),
    )
    say(console, "Amdahl: the whole model's speedup over eager if that hotspot alone ran at its floor.")
    say(console, "A coarse hotspot is made of fine ones, so their shares overlap.\n")
    for rank, hotspot in enumerate(report.hotspots, start=1):
        say(console, f"{rank}. {hotspot.name}: {', '.join(hotspot.shapes)}")
        for line in hotspot.source_lines[:_SHOWN_SOURCE_LINES]:
            say(console, f"     {line}", "dim")
    for note in report.notes:
        say(console, f"Note: {note}")


def check(evaluation: Evaluation, as_json: bool) -> None:
    timing = evaluation.timing
    if as_json:
        return _print_json(
            verdict="accept" if evaluation.accepted else "reject",
            stage=evaluation.stage,
            reason=evaluation.reason,
            speedup=timing.speedup if timing else None,
        )
    console = make_console()
    verdict = "Accepted" if evaluation.accepted else f"Rejected at the {evaluation.stage} stage"
    say(console, f"{verdict}: {evaluation.reason}")
    if timing:
        low, high = timing.interval
        say(
            console,
            f"{timing.candidate_ms:.4g} ms against {timing.reference_ms:.4g} ms for the eager reference, "
            f"a speedup of {timing.speedup:.2f}x (95% interval {low:.2f} to {high:.2f}).",
        )
    elif evaluation.accepted:
        say(console, "It is untimed, and has no speedup.")


def verify(verdict: ModelVerdict, as_json: bool) -> None:
    if as_json:
        return _print_json(
            verdict="accept" if verdict.accepted else "reject",
            reason=verdict.reason,
            won=verdict.race is not None and verdict.race.won,
            result=_result(verdict.race),
            outcome=tell_verdict(verdict),
        )
    console = make_console()
    if verdict.accepted:
        say(console, f"The check passed: {verdict.reason}")
    _print_race(console, verdict.race)
    say(console, tell_verdict(verdict), "bold")


def _result(race: RaceResult | None) -> dict[str, Any] | None:
    return race.model_dump(include=_RESULT_KEYS) if race and race.compile_ms is not None else None


def _next_command(report: Status) -> str | None:
    command = SessionFolder(report.session).command
    if report.state == "running":
        return None
    if report.state == "stopped":
        return command("resume")
    if report.race and report.race.won:
        return f"{command('export')} --patch fast.patch"
    return f"{command('resume')} --minutes 5" if report.hotspots else None


def _print_race(console: "Console", race: RaceResult | None) -> None:
    if race is None:
        return
    rows = [(name, f"{median(samples):.4g}") for name, samples in race.samples_ms.items()]
    _print_table(console, ("Whole model", "Median ms>"), rows)
    for name, why in race.skipped.items():
        say(console, f"Skipped {name}: {why}")


def _print_table(console: "Console", headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that ends in ">" marks a column of numbers."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        numeric = header.endswith(">")
        table.add_column(header.removesuffix(">"), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(str(cell)) for cell in row))
    if table.row_count:
        console.print("", table, "", sep="\n")


def _print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2))
