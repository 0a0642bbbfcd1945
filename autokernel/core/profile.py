"""Where a model spends its time."""

from typing import Literal

from pydantic import Field

from autokernel.core.graph import Graph, Occurrence
from autokernel.core.problem import Problem
from autokernel.core.record import Record


class Placement(Record):
    """Where and how a model file is to run."""

    device: str = "cpu"  # "cpu", "cuda", "cuda:N", or "auto": a GPU if there is one
    dtype: str | None = None  # floating-point weights and inputs are cast to it
    for_gpu: bool = False  # whether its kernels are for a GPU, even where the model has to run on the CPU
    dynamic: bool = False  # whether batch and length vary in use, though the file has no DYNAMIC_DIMS


class Hardware(Record):
    """Measurements compare only where this is equal."""

    device: str
    name: str
    vector_isa: str
    threads: int
    torch_version: str
    target: str | None = None  # a GPU's architecture, such as "sm_90"

    @property
    def details(self) -> str:
        return self.target or f"{self.vector_isa}, {self.threads} threads"


class Ceilings(Record):
    """The roofline's ceilings, as measured on this machine."""

    flops_per_s: float
    memory_bytes_per_s: float
    cache_bytes_per_s: float
    # On a GPU: of matrix products, by dtype, and "tf32". `flops_per_s` is the one of the model's dtype.
    flops_by_dtype: dict[str, float] = Field(default_factory=dict)


class GpuActivity(Record):
    """What one call of the eager model asks of the GPU."""

    launches: int  # kernels, copies and fills
    busy_ms: float
    launch_ms: float  # that the host spends in the calls that launch them
    queue_ms: float  # from each launch to its start on the GPU, summed
    idle_share: float  # of the wall time


class Substitution(Record):
    """What a kernel replaces where the problem is not a piece of a graph."""

    function: tuple[str, str] | None = None  # its module and its name. None: the whole model
    definition: str  # a hash of its source
    signature: str  # of the function's arguments, or the model's settings
    init_inputs: str = "[]"  # as Python


class Hotspot(Record):
    """All occurrences of one region. Times and costs are for one call of the region."""

    id: str
    name: str
    grain: Literal["fine", "coarse"]  # fine regions never overlap; a coarse one is a union of them
    parts: tuple[str, ...] = ()  # of a coarse hotspot: the ids of its fine ones, with repeats
    occurrences: tuple[Occurrence, ...]
    problem: Problem
    calls: int  # per call of the model
    share: float  # of the eager model's wall time, all calls together
    eager_ms: float
    floor_ms: float
    flops: int
    bytes: int
    bound: Literal["compute", "memory"]
    shapes: tuple[str, ...]
    source_lines: tuple[str, ...]
    substitution: Substitution | None = None  # with --region or --start-from
    # On a GPU, `eager_ms` is time on the device, and this is the host's time for issuing the work.
    host_ms: float | None = None

    @property
    def amdahl_speedup(self) -> float:
        """The whole model's speedup over eager if this hotspot alone ran at its roofline."""
        return 1 / (1 - self.share * max(0.0, 1 - self.floor_ms / self.eager_ms))


class ModelIdentity(Record):
    """A session goes on only while these are unchanged."""

    sources: dict[str, str]  # the model file and the local files that it imports: path -> content hash
    weights: str


class Profile(Record):
    identity: ModelIdentity
    hardware: Hardware
    ceilings: Ceilings
    dtype: str
    signature: str  # of the inputs that were captured, as a patch's gate spells it
    eager_ms: float
    graphs: tuple[Graph, ...]
    hotspots: tuple[Hotspot, ...]  # the largest possible gain first
    placement: Placement = Placement()  # never "auto"
    gpu: GpuActivity | None = None
    notes: tuple[str, ...] = ()  # what was left to PyTorch, and why
    # Where shapes vary: the traced modules, with each tensor's named axes, and their calls' signatures.
    entry_modules: dict[str, dict[str, tuple[str | None, ...]]] = Field(default_factory=dict)
    signatures: tuple[str, ...] = ()
