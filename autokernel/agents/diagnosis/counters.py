"""Rules over Nsight Compute's counters."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from autokernel.agents.diagnosis.finding import BOUND_WEIGHT, Finding, worst_first
from autokernel.core.measurement import KernelCounters
from autokernel.core.metrics import METRICS, STALLS

_BUSY = 60  # percent of a unit's peak, under which it bounds nothing
_SATURATED = 80
_WORTH_TELLING = 0.05
_PIPES = {
    "tensor": "the tensor cores",
    "fma": "multiply-adds",
    "alu": "integer and logic instructions",
    "fp64": "fp64 arithmetic",
    "special": "special functions and conversions",
}
_LEVELS = {"dram": "device memory", "l2": "L2", "l1": "L1 and shared memory"}
_LIMITERS = ("warps", "blocks", "registers", "shared_memory")
_MORE_WARPS = {
    "warps": "Choose a block size that divides the multiprocessor's threads.",
    "blocks": "Give each block more warps.",
    "registers": "Keep fewer values live in each thread: smaller tiles, or more warps for the same tile.",
    "shared memory": "Use smaller tiles or fewer pipeline stages.",
}


def more_warps(limiter: str) -> str:
    return _MORE_WARPS[limiter]


class Launch:
    """One launch's counters. One that the report lacks reads as NaN, for which no rule fires."""

    def __init__(self, counters: KernelCounters) -> None:
        self.name, self._metrics = counters.name, counters.metrics

    def __getitem__(self, short_name: str) -> float:
        return self._metrics.get(METRICS[short_name], math.nan)

    @property
    def bound(self) -> Literal["compute", "memory", "latency"] | None:
        if math.isnan(self["compute"] + self["memory"]):
            return None
        if max(self["compute"], self["memory"]) < _BUSY:
            return "latency"
        return "compute" if self["compute"] > self["memory"] else "memory"

    @property
    def limiter(self) -> str | None:
        """What keeps more blocks off a multiprocessor."""
        limits = {name.replace("_", " "): self[f"limit_by_{name}"] for name in _LIMITERS}
        return min((name for name in limits if limits[name] > 0), key=limits.__getitem__, default=None)

    @property
    def stalls(self) -> dict[str, float]:
        """Each reason's share of the warps' time, the largest first."""
        shares = {stall: _ratio(self[stall], self["cycles_per_issue"]) for stall in STALLS}
        return dict(sorted(((s, share) for s, share in shares.items() if share > 0), key=lambda x: -x[1]))

    def waste(self, unit: str) -> float:
        """The share of the sectors or wavefronts that an ideal access pattern would not need."""
        return _ratio(self[unit] - self[f"ideal_{unit}"], self[unit])

    @property
    def local_share(self) -> float:
        return _ratio(self["local_loads"] + self["local_stores"], self["instructions"])

    def busiest(self, units: dict[str, str]) -> str | None:
        return max((unit for unit in units if self[unit] > 0), key=self.__getitem__, default=None)

    def findings(self) -> list[Finding]:
        found = (*self._traffic_flaws(), *self._arithmetic_flaws(), *self._idleness(), *self._plain_bound())
        return worst_first(finding for finding in found if finding.weight >= _WORTH_TELLING)

    def facts(self) -> list[str]:
        """A line for each subject that the report covers."""
        stalls = (f"{share:.0%} {stall} ({STALLS[stall]})" for stall, share in [*self.stalls.items()][:3])
        lines = [
            f"Bound by {self.bound}: compute is at {self['compute']:.0f}% of its peak, "
            f"memory at {self['memory']:.0f}%.",
            "Units: "
            + ", ".join(f"{unit} {self[unit]:.0f}%" for unit in _PIPES | _LEVELS if self[unit] >= 1),
            f"Device memory: {self['bytes_read'] / 1e6:.3g} MB read, {self['bytes_written'] / 1e6:.3g} MB "
            f"written. Hits: L1 {self['l1_hits']:.0f}%, L2 {self['l2_hits']:.0f}%.",
            f"Launch: {self['blocks']:.0f} blocks of {self['threads']:.0f} threads, "
            f"with {self['registers']:.0f} registers each.",
            f"Occupancy: {self['occupancy']:.0f}% of a possible {self['most_occupancy']:.0f}%, "
            f"limited by {self.limiter}.",
            "Stalls: " + ", ".join(stalls),
            f"Coalescing: {self.waste('sectors'):.0%} of the global sectors are needless.",
            f"Bank conflicts: {self.waste('wavefronts'):.0%} of the shared-memory passes are needless.",
            f"Spills: {self.local_share:.0%} of the instructions go to local memory.",
        ]
        return [line for line in lines if "nan" not in line and not line.endswith(": ")]

    def _pressure(self, unit: str, *stalls: str) -> float:
        """How much waste on a unit matters: as much as the unit is busy, or warps wait for it."""
        return max(sum(self.stalls.get(stall, 0) for stall in stalls), self[unit] / 100)

    def _traffic_flaws(self) -> Iterator[Finding]:
        if (waste := self.waste("sectors")) > 0.1:
            yield Finding(
                "coalescing",
                "memory",
                waste * self._pressure("memory", "long_scoreboard", "lg_throttle"),
                f"Uncoalesced global accesses: {waste:.0%} of the sectors that it requests are needless.",
                "Let neighbouring threads touch neighbouring addresses, or transpose through shared memory.",
            )
        if (waste := self.waste("wavefronts")) > 0.1:
            yield Finding(
                "bank-conflicts",
                "memory",
                waste * self._pressure("l1", "mio_throttle", "short_scoreboard"),
                f"Shared-memory bank conflicts: {waste:.0%} of its passes through the banks are needless.",
                "Pad each row of the shared tile by one access width, or swizzle its columns.",
            )
        if self.local_share > 0:
            yield Finding(
                "spills",
                "compute",
                min(0.9, 8 * self.local_share),
                f"Spills: {self.local_share:.0%} of its instructions read or write local memory.",
                "Use smaller tiles or more warps, and index register arrays with constants only.",
            )

    def _arithmetic_flaws(self) -> Iterator[Finding]:
        pipe = self.busiest(_PIPES)
        if pipe in ("fp64", "special") and self[pipe] > max(_BUSY / 2, self["memory"]):
            remedies = {
                "fp64": "Compute in fp32: look for double literals, variables and library functions.",
                "special": "Hoist divisions, roots and conversions out of the loop, and use exp2 for exp.",
            }
            yield Finding(
                "fp64" if pipe == "fp64" else "special-functions",
                "compute",
                self[pipe] / 100,
                f"Bound by {_PIPES[pipe]}: that slow unit is busy {self[pipe]:.0f}% of the time.",
                remedies[pipe],
            )
        if self["lanes"] < 24:
            yield Finding(
                "divergence",
                "threading",
                (1 - self["lanes"] / 32) * max(0.5, self["compute"] / 100),
                f"Divergence: an instruction runs on {self['lanes']:.0f} of a warp's 32 threads, on average.",
                "Give a warp's threads the same path, and spread the work over all of them.",
            )

    def _idleness(self) -> Iterator[Finding]:
        busy = max(self["compute"], self["memory"])
        if busy >= _SATURATED:
            return
        if self["blocks"] < 0.9 * self["multiprocessors"]:
            yield Finding(
                "small-grid",
                "threading",
                1 - self["blocks"] / self["multiprocessors"],
                f"Too small a grid: {self['blocks']:.0f} blocks for {self['multiprocessors']:.0f} "
                "multiprocessors.",
                "Use smaller tiles, or split the reduction among blocks.",
            )
        # A tensor-core kernel hides latency by its pipeline, and does well with few warps.
        elif self["most_occupancy"] < 50 and self.limiter and not self["tensor"] > _BUSY / 2:
            yield Finding(
                "occupancy",
                "threading",
                (1 - busy / 100) * (1 - self["most_occupancy"] / 100),
                f"Low occupancy: at most {self['most_occupancy']:.0f}%, limited by {self.limiter}.",
                more_warps(self.limiter),
            )
        if (share := self.stalls.get("barrier", 0)) > 0.2:
            yield Finding(
                "barriers",
                "threading",
                share,
                f"Warps spend {share:.0%} of their time at barriers.",
                "Even out the work between barriers, and reduce with warp shuffles.",
            )

    def _plain_bound(self) -> Iterator[Finding]:
        if self.bound == "latency":
            stall = next(iter(self.stalls), None)
            yield Finding(
                "latency",
                "memory" if stall in ("long_scoreboard", "lg_throttle") else "compute",
                BOUND_WEIGHT,
                f"Bound by latency: no unit reaches {_BUSY}% of its peak."
                + (f" The main stall is {stall}: {STALLS[stall]}." if stall else ""),
                "Keep more in flight: wider loads, several issued before their first use, more stages.",
            )
        elif self.bound == "memory":
            # L2's own figure is higher even where data only passes through it, to and from device memory.
            level = "dram" if self["dram"] >= 0.95 * self["memory"] else self.busiest(_LEVELS) or "dram"
            yield Finding(
                "bandwidth",
                "memory",
                BOUND_WEIGHT,
                f"Bound by the bandwidth of {_LEVELS[level]}, at {self['memory']:.0f}% of the peak.",
                "Move fewer bytes: read each input once, and fuse so that intermediates stay on the chip."
                if level == "dram"
                else "Reuse each loaded value more often, with larger tiles in registers.",
            )
        elif self.bound == "compute":
            pipe = self.busiest(_PIPES)
            yield Finding(
                "compute",
                "compute",
                BOUND_WEIGHT,
                f"Bound by arithmetic, at {self['compute']:.0f}% of the peak"
                + (f", most of all by {_PIPES[pipe]}." if pipe else "."),
                "Issue fewer instructions: hoist index arithmetic, use wider accesses, skip masked tiles.",
            )


def by_time(launches: Sequence[KernelCounters]) -> list[tuple[Launch, float]]:
    """Each kernel's longest launch, and the share of all its launches in the time. The largest first."""
    totals: dict[str, float] = {}
    longest: dict[str, Launch] = {}
    for launch in sorted(map(Launch, launches), key=_duration):
        totals[launch.name] = totals.get(launch.name, 0) + _duration(launch)
        longest[launch.name] = launch
    whole = sum(totals.values())
    return [(longest[name], totals[name] / whole) for name in sorted(totals, key=lambda name: -totals[name])]


def findings(launches: Sequence[KernelCounters]) -> Iterator[Finding]:
    kernels = by_time(launches)
    for launch, share in kernels:
        for finding in launch.findings():
            text = f"{launch.name}: {finding.text}" if len(kernels) > 1 else finding.text
            yield finding._replace(weight=finding.weight * share / kernels[0][1], text=text)


def _duration(launch: Launch) -> float:
    return launch["duration"] if launch["duration"] > 0 else 1.0


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
