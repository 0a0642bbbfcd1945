"""What the harness found out about a whole model."""

from autokernel.core.record import Record


class RaceResult(Record):
    """The patched model against every baseline, interleaved in one fresh process."""

    samples_ms: dict[str, tuple[float, ...]]  # by contender, one per round
    skipped: dict[str, str]  # baseline -> why
    best_baseline: str
    eager_ms: float
    compile_ms: float | None  # the fastest torch.compile setting
    optimized_ms: float
    speedup: float  # over the best baseline
    interval: tuple[float, float]

    @property
    def won(self) -> bool:
        """Never over eager alone."""
        return self.compile_ms is not None and self.interval[0] > 1


class ModelVerdict(Record):
    """The check of a whole patched model and, if it passed, its race."""

    accepted: bool
    reason: str
    race: RaceResult | None = None
