"""The timer: contenders take turns, and are compared round by round."""

import functools
import gc
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter  # bound now, before any candidate can replace it

import torch

from autokernel.harness import gpu_timing
from autokernel.harness.gpu_lock import exclusive
from autokernel.runtime.tf32 import tf32_allowed

Contender = Callable[[], object]
Lap = Callable[[], float]  # makes one call, and says how many seconds it took
Samples = dict[str, list[float]]
_MISS_RATE = 0.05


def interleave(
    contenders: Mapping[str, Contender],
    *,
    seconds: float,
    min_rounds: int = 9,
    max_rounds: int = 101,
    turn_s: float = 0.0,
    warm_turns: bool = False,
    device: torch.device | None = None,
) -> Samples:
    """One time in milliseconds per contender and round: the median call of a turn that lasts `turn_s`.

    With `warm_turns`, a turn starts with an untimed call that wins the caches back, as in a process that
    serves one model. On a GPU, each call is timed by device events with all streams drained.
    """
    laps: dict[str, Lap] = {
        name: functools.partial(stopwatch(device), run) for name, run in contenders.items()
    }
    with exclusive(device):
        return take_turns(laps, seconds, range(min_rounds, max_rounds), turn_s, warm_turns)


def take_turns(
    laps: Mapping[str, Lap],
    seconds: float,
    rounds: range,
    turn_s: float,
    warm_turns: bool = False,
    decided: Callable[[Samples], bool] = lambda samples: False,
    before_round: Callable[[], object] = lambda: None,
) -> Samples:
    """The order rotates, so that nobody always follows the same rival."""
    names = list(laps)
    samples: Samples = {name: [] for name in names}
    deadline = perf_counter() + seconds
    collecting = gc.isenabled()
    gc.disable()
    try:
        for index in range(rounds.stop):
            if (index >= rounds.start and perf_counter() > deadline) or decided(samples):
                break
            before_round()
            shift = index % len(names)
            for name in names[shift:] + names[:shift]:
                if warm_turns:
                    laps[name]()
                samples[name].append(statistics.median(turn(laps[name], turn_s)) * 1e3)
    finally:
        if collecting:
            gc.enable()
    return samples


def turn(lap: Lap, seconds: float) -> list[float]:
    end = perf_counter() + seconds
    times = [lap()]
    while perf_counter() < end:
        times.append(lap())
    return times


def stopwatch(device: torch.device | None) -> Callable[[Contender], float]:
    return gpu_timing.drained_seconds if device and device.type == "cuda" else _wall_seconds


def _wall_seconds(run: Contender) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def tf32_policy() -> str:
    matmuls, convolutions = ("on" if allowed else "off" for allowed in tf32_allowed())
    return f"TF32 {matmuls} for matmuls, {convolutions} for convolutions"


def paired_speedup(
    baseline_ms: Sequence[float], rival_ms: Sequence[float]
) -> tuple[float, tuple[float, float]]:
    """The median of the rounds' ratios, and an interval between two of the ratios.

    From six independent rounds on, it holds the true median at least 95% of the time, whatever the noise.
    """
    ratios = sorted(baseline / rival for baseline, rival in zip(baseline_ms, rival_ms, strict=True))
    spared = _outliers_spared(len(ratios))
    return statistics.median(ratios), (ratios[spared], ratios[-spared - 1])


@functools.cache
def _outliers_spared(rounds: int) -> int:
    """The most ratios that may be left out at each end: each falls below the median as a coin does."""
    spared, ways = 0, 1 + rounds
    while 2 * ways / 2**rounds <= _MISS_RATE:
        spared += 1
        ways += math.comb(rounds, spared + 1)
    return spared
