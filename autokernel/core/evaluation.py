"""What the harness found out about a candidate or a whole model."""

from typing import Literal, Self

from pydantic import model_validator

from autokernel.core.measurement import KernelResources, Timing
from autokernel.core.profile import Hardware
from autokernel.core.record import Record

Backend = Literal["cpp", "triton", "cuda"]
Stage = Literal["smoke", "shapes", "stability", "determinism", "edges"]


class Evidence(Record):
    """What was seen to be built and run. Comments and names cannot move it."""

    backend: Backend
    launches: int  # kernel steps per call
    prepared_bytes: int = 0
    vector_bits: int = 0  # the widest arithmetic in the machine code
    accumulators: int = 0  # the most registers that one loop accumulates into
    prefetches: bool = False
    resources: tuple[KernelResources, ...] = ()  # of each GPU kernel that was compiled
    vectoriser: str = ""  # the C++ compiler's report on the source's own loops
    on_pytorch: tuple[str, ...] = ()  # the operators that a call leaves to PyTorch


class Evaluation(Record):
    stage: Stage | None  # where it was rejected
    reason: str
    timing: Timing | None = None  # an accepted candidate has none if it ran in an interpreter
    evidence: Evidence | None = None
    ran: bool = True  # False if it could only be compiled here: it is then neither accepted nor rejected
    warnings: tuple[str, ...] = ()
    hardware: Hardware | None = None
    case: str | None = None  # the one that rejected it, as `check --case` takes it
    seed: int = 0

    @property
    def accepted(self) -> bool:
        return self.stage is None and self.ran

    @property
    def rejected(self) -> bool:
        return self.stage is not None

    def beside_floor(self, floor_ms: float) -> Self:
        return self.model_copy(update={"timing": self.timing and self.timing.beside_floor(floor_ms)})

    @model_validator(mode="after")
    def _only_correct_candidates_are_timed(self) -> Self:
        if self.timing is not None and not self.accepted:
            raise ValueError("a rejected candidate cannot have a timing")
        return self
