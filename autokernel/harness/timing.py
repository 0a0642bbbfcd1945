"""The timer: contenders take turns, and are compared round by round."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Contender = Callable[[], object]
_RESAMPLES = 1000


def interleave(
    contenders: Mapping[str, Contender],
    *,
    seconds: float,
    min_rounds: int = 9,
    max_rounds: int = 101,
    turn_s: float = 0.0,
    warm_turns: bool = False,
) -> dict[str, list[float]]:
    """One time in milliseconds per contender and round: the median call of a turn that lasts `turn_s`.

    The order rotates, so that nobody always follows the same rival. With `warm_turns`, a turn starts with
    an untimed call that wins the caches back, as in a process that serves one model.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    collecting = gc.isenabled()
    gc.disable()
    try:
        for index in range(max_rounds):
            if index >= min_rounds and time.perf_counter() > deadline:
                break
            shift = index % len(names)
            for name in names[shift:] + names[:shift]:
                if warm_turns:
                    contenders[name]()
                samples[name].append(_turn_ms(contenders[name], turn_s))
    finally:
        if collecting:
            gc.enable()
    return samples


def _turn_ms(contender: Contender, turn_s: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + turn_s
    while True:
        start = time.perf_counter()
        contender()
        now = time.perf_counter()
        times.append(now - start)
        if now >= end:
            return statistics.median(times) * 1e3


def paired_speedup(
    baseline_ms: Sequence[float], rival_ms: Sequence[float]
) -> tuple[float, tuple[float, float]]:
    """The median of the rounds' ratios, and its 95% bootstrap interval."""
    ratios = [baseline / rival for baseline, rival in zip(baseline_ms, rival_ms, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return statistics.median(ratios), (medians[tail], medians[-tail - 1])
