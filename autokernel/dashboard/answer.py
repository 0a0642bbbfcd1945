"""The headline of a session, and the race's timings that it rests on."""

from statistics import median, quantiles
from typing import Literal, NamedTuple

from autokernel.core.race import RaceResult
from autokernel.dashboard.history import History


class Headline(NamedTuple):
    text: str
    tone: Literal["good", "bad", "plain"]


class Contender(NamedTuple):
    name: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    role: Literal["patched", "best", "other"]


def headline(history: History) -> Headline:
    """Only a race that was won gets its figure up here."""
    if history.result is None:
        return Headline("No result" if history.finished else "No result yet", "plain")
    verdict, race = history.result.verdict, history.result.verdict.race
    if not verdict.accepted:
        return Headline("The check failed", "bad")
    if race is None or race.compile_ms is None:
        return Headline("No verified win", "plain")
    if race.won:
        return Headline(f"{race.speedup:.2f}x faster", "good")
    if race.interval[1] < 1:
        return Headline("Slower than PyTorch", "bad")
    return Headline("No measurable gain", "plain")


def contenders(race: RaceResult) -> list[Contender]:
    """The fastest first."""
    found = []
    for name, samples in race.samples_ms.items():
        low, _, high = quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
        role: Literal["patched", "best", "other"] = (
            "patched" if name == "patched" else "best" if name == race.best_baseline else "other"
        )
        found.append(Contender(name, median(samples), (low, high), role))
    return sorted(found, key=lambda contender: contender.median_ms)


def rounds(race: RaceResult) -> list[tuple[tuple[float, ...], float]]:
    """Each round's times, in the order of `samples_ms`, and its ratio."""
    samples = race.samples_ms
    ratios = [best / own for best, own in zip(samples[race.best_baseline], samples["patched"], strict=True)]
    return list(zip(zip(*samples.values(), strict=True), ratios, strict=True))
