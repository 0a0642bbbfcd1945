"""Which resources a timed kernel already uses to the full."""

from autokernel.core.knob import Concern
from autokernel.core.measurement import Counters, Timing
from autokernel.core.metrics import CHIP_METRICS
from autokernel.core.profile import Ceilings, Hotspot

_SATURATED = 0.75  # of the peak


def saturated(
    hotspot: Hotspot, ceilings: Ceilings, timing: Timing, counters: Counters | None
) -> frozenset[Concern]:
    """By the counters of its longest launch, or else by the roofline."""
    seconds = timing.candidate_ms / 1e3
    used: dict[Concern, float] = {
        "compute": hotspot.flops / seconds / ceilings.flops_per_s,
        "memory": hotspot.floor_ms / timing.candidate_ms if hotspot.bound == "memory" else 0.0,
    }
    if counters and counters.launches:
        longest = max(counters.launches, key=lambda launch: launch.metrics.get(CHIP_METRICS["duration"], 0))
        for concern in used:
            if (percent := longest.metrics.get(CHIP_METRICS[concern])) is not None:
                used[concern] = percent / 100
    return frozenset(concern for concern, share in used.items() if share >= _SATURATED)
