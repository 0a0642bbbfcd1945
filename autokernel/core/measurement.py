"""What a timer, a compiler and a profiler say about one candidate."""

from autokernel.core.record import Record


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
