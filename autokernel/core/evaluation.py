"""What the harness found out about a candidate or a whole model."""

from typing import Literal, Self

from pydantic import model_validator

from autokernel.core.record import Record

Backend = Literal["cpp", "triton"]
Stage = Literal["smoke", "shapes", "stability", "determinism", "edges"]


class Timing(Record):
    """A paired race against the eager reference."""

    reference_ms: float
    candidate_ms: float
    speedup: float
    interval: tuple[float, float]


class Evidence(Record):
    """What was seen to be built and run. Comments and names cannot move it."""

    backend: Backend
    launches: int  # kernel steps per call
    prepared_bytes: int = 0
    vector_bits: int = 0  # the widest arithmetic in the machine code
    accumulators: int = 0  # the most registers that one loop accumulates into
    prefetches: bool = False


class Evaluation(Record):
    stage: Stage | None  # where it was rejected
    reason: str
    timing: Timing | None = None  # an accepted candidate has none if it ran in an interpreter
    evidence: Evidence | None = None

    @property
    def accepted(self) -> bool:
        return self.stage is None

    @model_validator(mode="after")
    def _only_correct_candidates_are_timed(self) -> Self:
        if self.timing is not None and not self.accepted:
            raise ValueError("a rejected candidate cannot have a timing")
        return self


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
