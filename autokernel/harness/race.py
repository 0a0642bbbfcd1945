"""Races whole models, and says how far the patched one is ahead of the best of the others."""

import copy
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autokernel.core.race import RaceResult
from autokernel.harness.timing import Contender, interleave, paired_speedup, stopwatch

EAGER = "eager"
PATCHED = "patched"

_TURN_S = 0.03
_FEWEST_ROUNDS = 7
_LONG_CALL_S = 0.2  # refilling the caches is lost in a call this long


def race_models(
    models: Mapping[str, Callable[..., Any]],
    draws: Sequence[list[Any]],
    *,
    seconds: float,
    device: torch.device,
    rounds: int = _FEWEST_ROUNDS,
    patience_s: float = 0.0,
    shapes_differ: bool = False,
) -> dict[str, list[float]]:
    """Races for `seconds`, and on to `rounds` rounds if those fit in `patience_s`. Inputs rotate.

    If `shapes_differ`, each turn goes through all the draws, and a time is the mean of their calls.
    """
    calls = len(draws) if shapes_differ else 1
    contenders = {name: _rotating(model, draws, calls) for name, model in models.items()}
    with torch.no_grad():
        calls_s = sum(map(stopwatch(device), contenders.values()))
        warm_turns = calls_s / len(contenders) < _LONG_CALL_S
        rounds = max(_FEWEST_ROUNDS, min(rounds, int(patience_s / (calls_s * (1 + warm_turns)))))
        samples = interleave(
            contenders,
            seconds=seconds,
            min_rounds=rounds,
            turn_s=_TURN_S,
            warm_turns=warm_turns,
            device=device,
        )
    return {name: [time_ms / calls for time_ms in times] for name, times in samples.items()}


def device_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).bernoulli_(1))  # a failed recording breaks random draws
    except RuntimeError:
        return False


def summarise(samples_ms: Mapping[str, Sequence[float]], skipped: Mapping[str, str]) -> RaceResult:
    medians = {name: statistics.median(samples) for name, samples in samples_ms.items()}
    baselines = [name for name in medians if name != PATCHED]
    best = min(baselines, key=medians.__getitem__)
    speedup, interval = paired_speedup(samples_ms[best], samples_ms[PATCHED])
    return RaceResult(
        samples_ms={name: tuple(samples) for name, samples in samples_ms.items()},
        skipped=dict(skipped),
        best_baseline=best,
        eager_ms=medians[EAGER],
        compile_ms=min((medians[name] for name in baselines if name != EAGER), default=None),
        optimized_ms=medians[PATCHED],
        speedup=speedup,
        interval=interval,
    )


def _rotating(model: Callable[..., Any], draws: Sequence[list[Any]], calls: int) -> Contender:
    inputs = itertools.cycle(copy.deepcopy(draws))  # its own, since a model may write to them

    def call() -> Any:
        for _ in range(calls - 1):
            model(*next(inputs))
        return model(*next(inputs))

    return call
