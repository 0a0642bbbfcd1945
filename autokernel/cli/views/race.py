"""The check and the race of a whole model."""

from statistics import median
from typing import TYPE_CHECKING, Any

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table
from autokernel.core.race import ModelVerdict, RaceResult, tell_memory
from autokernel.pipeline.outcome import tell_verdict

if TYPE_CHECKING:
    from rich.console import Console


_RESULT_KEYS = {"eager_ms", "compile_ms", "optimized_ms", "speedup", "interval"}
_DETAIL_KEYS = {"best_baseline", "skipped", "policy", "tf32_ms", "extra_bytes", "shapes", "generation"}


def show(verdict: ModelVerdict, as_json: bool) -> None:
    if as_json:
        return print_json(
            verdict="accept" if verdict.accepted else "reject",
            reason=verdict.reason,
            won=verdict.race is not None and verdict.race.won,
            result=race_json(verdict.race),
            details=verdict.race and verdict.race.model_dump(include=_DETAIL_KEYS),
            outcome=tell_verdict(verdict),
        )
    console = make_console()
    if verdict.accepted:
        say(console, f"The check passed: {verdict.reason}")
    print_race(console, verdict.race)
    say(console, tell_verdict(verdict), "bold")


def race_json(race: RaceResult | None) -> dict[str, Any] | None:
    return race.model_dump(include=_RESULT_KEYS) if race and race.compile_ms is not None else None


def print_race(console: "Console", race: RaceResult | None) -> None:
    if race is None:
        return
    rows = [(name, f"{median(samples):.4g}") for name, samples in race.samples_ms.items()]
    print_table(console, ("Whole model", "Median ms>"), rows)
    for name, why in race.skipped.items():
        say(console, f"Skipped {name}: {why}")
    for name, time_ms in race.tf32_ms.items():
        say(console, f"Less precise, so no baseline: {name} takes {time_ms:.4g} ms.")
    for name, speed in race.generation.items():
        say(
            console,
            f"{name}: first token in {speed.first_token_ms:.3g} ms, then {speed.tokens_per_s:.3g} tokens/s.",
        )
    if race.shapes:
        say(console, f"Each time is the mean over inputs of {', '.join(race.shapes)}.")
    if race.policy:
        say(console, f"Timed by {race.policy}.")
    if race.extra_bytes:
        say(console, f"Between calls the patch holds {tell_memory(race.extra_bytes)}.")
