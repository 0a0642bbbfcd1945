"""What the judge and a candidate's worker say to each other. The worker never gets an answer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autokernel.core.evaluation import Evidence
from autokernel.harness.calls import CallPlan
from autokernel.harness.compare import Leaves
from autokernel.harness.work import Operation


@dataclass(frozen=True)
class Job:
    reference: Path
    device: str
    states: dict[bool, dict[str, Any]]  # the problem's own weights, and re-drawn ones
    call_plan: CallPlan
    is_region: bool
    working_set_bytes: int
    as_if_on_gpu: bool = False  # for a Triton candidate that asks for one


@dataclass(frozen=True)
class Manner:
    """How one call is made and watched. The last three are for Triton's interpreter."""

    same_addresses: bool = False
    closely: bool = False  # follow each value to its maker, and delay other threads and streams
    seconds: float = 0.0  # after which it gives up
    programs: int | None = None  # of each launch, spread evenly over its grid. None: all
    order: int = 0  # 1 and -1: forwards and backwards, looking for programs that depend on each other


@dataclass(frozen=True)
class Observation:
    outputs: Leaves
    devices: dict[str, str]  # where the outputs lay
    misconduct: str | None
    returned_view: bool
    overwrote_earlier_result: bool
    launches: int
    operations: list[Operation]  # that PyTorch ran
    all_from_pytorch: bool
    left_threads: bool
    interpreted_s: float  # of processor time
    used_atomics: bool
    precision_note: str | None


@dataclass(frozen=True)
class Compiled:
    evidence: Evidence | None  # None if it launched nothing
    forms: dict[str, str]  # of the outputs


@dataclass(frozen=True)
class Failure:
    """The candidate raised."""

    message: str


@dataclass(frozen=True)
class TooSlow:
    """The interpreter gave up on a call that would have taken about `seconds`."""

    seconds: float


@dataclass(frozen=True)
class NeedsGpu:
    """The candidate tried to launch CUDA on the CPU."""
