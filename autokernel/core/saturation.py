"""Which resources a timed kernel already uses to the full."""

from autokernel.core.knob import Concern
from autokernel.core.measurement import Counters, Timing
from autokernel.core.profile import Ceilings, Hotspot

_SATURATED = 0.75  # of the peak
_METRICS: dict[Concern, str] = {
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
}


def saturated(
    hotspot: Hotspot, ceilings: Ceilings, timing: Timing, counters: Counters | None
) -> frozenset[Concern]:
    """By the counters if every launch has them, or else by the roofline."""
    seconds = timing.candidate_ms / 1e3
    used: dict[Concern, float] = {
        "compute": hotspot.flops / seconds / ceilings.flops_per_s,
        "memory": hotspot.floor_ms / timing.candidate_ms if hotspot.bound == "memory" else 0.0,
    }
    launches = counters.launches if counters else ()
    for concern, metric in _METRICS.items():
        if launches and all(metric in launch.metrics for launch in launches):
            used[concern] = min(launch.metrics[metric] for launch in launches) / 100
    return frozenset(concern for concern, share in used.items() if share >= _SATURATED)
