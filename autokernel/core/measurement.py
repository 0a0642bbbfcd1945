"""What a timer, a compiler and a profiler say about one candidate."""

from typing import Self

from autokernel.core.record import Record

_CEILING_SLACK = 1.15


class Timing(Record):
    """A paired race against the eager reference."""

    reference_ms: float
    candidate_ms: float
    speedup: float
    interval: tuple[float, float]
    reference_peak_bytes: int | None = None
    candidate_peak_bytes: int | None = None
    policy: str = ""  # the caches and the precision settings, the same on both sides
    flags: tuple[str, ...] = ()  # reasons to doubt the figure
    # The leader's standing times this kernel's speed over the leader's, where the two raced each other.
    by_leader: float | None = None

    @property
    def standing(self) -> float:
        """For ranking, never for reporting: kernels drift less against each other than against eager."""
        return self.by_leader or self.speedup

    @property
    def won(self) -> bool:
        return self.interval[0] > 1

    def flagged(self, *flags: str) -> Self:
        return self.model_copy(update={"flags": (*self.flags, *flags)})

    def beside_floor(self, floor_ms: float) -> Self:
        """Flagged if it beats the roofline by more than the ceilings' own measurement may be off."""
        if self.candidate_ms * _CEILING_SLACK >= floor_ms:
            return self
        return self.flagged(
            f"the time is beyond the roofline, whose floor is {floor_ms:.3g} ms: "
            "the kernel does less work than the reference, or the figure is wrong"
        )


class KernelResources(Record):
    """The compiler's report on one GPU kernel."""

    name: str
    target: str
    threads: int  # per block
    registers: int  # per thread
    spill_bytes: int
    shared_bytes: int
    load_bits: int = 0  # the widest load from global memory
    tensor_cores: bool = False
    async_copies: bool = False
    shuffles: bool = False
    barriers: bool = False


class KernelCounters(Record):
    """Nsight Compute's metrics for one launch."""

    name: str
    metrics: dict[str, float]


class Counters(Record):
    launches: tuple[KernelCounters, ...] = ()
    unavailable: str | None = None  # why this machine gives no counters at all, with the fix
    failure: str | None = None  # why this one candidate has none
