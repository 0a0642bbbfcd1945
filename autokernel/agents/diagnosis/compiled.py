"""Rules over what a compiler made of a candidate. They need neither counters nor a GPU."""

from collections.abc import Iterator

from autokernel.agents.diagnosis.counters import more_warps
from autokernel.agents.diagnosis.finding import Finding
from autokernel.agents.roles import Brief
from autokernel.backends import targets
from autokernel.core.evaluation import Evidence
from autokernel.core.measurement import KernelResources, Timing

_SHORT_STEP_MS = 0.01  # around what it costs to wake a team of threads and wait for it
_SHORT_LAUNCH_MS = 0.004  # around what a GPU needs to fill up and drain
_ENOUGH_ACCUMULATORS = 8  # two multiply-add units with a latency of four cycles
_VECTOR_BITS = {"AVX512": 512, "AVX2": 256}  # 128 elsewhere
_LOW_OCCUPANCY = 0.25


def on_cpu(brief: Brief, timing: Timing, evidence: Evidence) -> Iterator[Finding]:
    step_ms = timing.candidate_ms / max(1, evidence.launches)
    if step_ms < _SHORT_STEP_MS and evidence.launches > 1:
        yield Finding(
            "launches",
            "fusion",
            0.8,
            f"{evidence.launches} steps average {step_ms * 1e3:.2g} us: little more than the waits between.",
            "Fuse neighbouring steps.",
        )
    elif step_ms < _SHORT_STEP_MS and brief.hardware.threads > 1:
        yield Finding(
            "threads",
            "threading",
            0.8,
            f"The call takes {step_ms * 1e3:.2g} us: little more than waking the threads.",
            "Use fewer threads.",
        )
    width = _VECTOR_BITS.get(brief.hardware.vector_isa.upper(), 128)
    if evidence.vector_bits < width:
        missed = next((line for line in evidence.vectoriser.splitlines() if "not vectorised" in line), "")
        yield Finding(
            "vectorisation",
            "compute",
            0.7,
            f"The machine code does not use this CPU's {width}-bit vectors. {missed}".strip(),
            "Write the inner loops with full-width vectors along the contiguous axis.",
        )
    if brief.hotspot.bound == "compute" and 0 < evidence.accumulators < _ENOUGH_ACCUMULATORS:
        yield Finding(
            "accumulators",
            "compute",
            0.5,
            f"No loop has more than {evidence.accumulators} accumulators, too few to hide their latency.",
            f"Use a register tile of at least {_ENOUGH_ACCUMULATORS} independent accumulators.",
        )
    yield from _passes_through_memory(brief, evidence)


def between_launches(brief: Brief, timing: Timing | None, evidence: Evidence) -> Iterator[Finding]:
    """What no single launch's counters show."""
    if timing and evidence.launches > 1 and timing.candidate_ms / evidence.launches < _SHORT_LAUNCH_MS:
        yield Finding(
            "launches",
            "fusion",
            0.95,
            f"{evidence.launches} launches average {timing.candidate_ms / evidence.launches * 1e3:.2g} us: "
            "little more than a launch costs.",
            "Fuse neighbouring kernels.",
        )
    yield from _passes_through_memory(brief, evidence)
    halves = any(tensor.spec.dtype.endswith("float16") for tensor in brief.hotspot.problem.inputs or ())
    scalar = evidence.resources and not any(kernel.tensor_cores for kernel in evidence.resources)
    if halves and scalar and brief.hotspot.bound == "compute" and not evidence.on_pytorch:
        yield Finding(
            "tensor-cores",
            "compute",
            0.9,
            "Bound by 16-bit products, and no kernel uses the tensor cores.",
            "Multiply 16-bit tiles with matrix instructions, and accumulate in fp32.",
        )


def in_kernel(brief: Brief, kernel: KernelResources) -> Iterator[Finding]:
    """Suspicions, for want of counters."""
    if kernel.spill_bytes:
        yield Finding(
            "spills",
            "compute",
            min(0.7, 0.2 + kernel.spill_bytes / 500),
            f"{kernel.name} spills {kernel.spill_bytes} bytes a thread to local memory.",
            "Use smaller tiles or more warps, and index register arrays with constants only.",
        )
    share, limiter = targets.occupancy(kernel)
    if share < _LOW_OCCUPANCY and not kernel.tensor_cores:
        yield Finding(
            "occupancy",
            "threading",
            0.55 - share,
            f"{kernel.name} can reach an occupancy of {share:.0%}, limited by {limiter}.",
            more_warps(limiter),
        )
    if brief.hotspot.bound == "memory" and 0 < kernel.load_bits < 128:
        yield Finding(
            "narrow-loads",
            "memory",
            0.35 if kernel.load_bits < 64 else 0.2,
            f"Bound by memory, and the widest load of {kernel.name} has {kernel.load_bits} bits.",
            "Let each thread load 128 contiguous, aligned bits at a time.",
        )


def describe(kernel: KernelResources) -> str:
    share, limiter = targets.occupancy(kernel)
    uses = {
        "tensor cores": kernel.tensor_cores,
        "asynchronous copies": kernel.async_copies,
        "shuffles": kernel.shuffles,
        "barriers": kernel.barriers,
    }
    return (
        f"{kernel.name}, compiled for {kernel.target}: {kernel.threads} threads a block, "
        f"{kernel.registers} registers, {kernel.spill_bytes} bytes spilled, {kernel.shared_bytes} bytes of "
        f"shared memory, loads of up to {kernel.load_bits} bits; "
        + ", ".join(feature if used else f"no {feature}" for feature, used in uses.items())
        + f". Occupancy can reach {share:.0%}, limited by {limiter}."
    )


def _passes_through_memory(brief: Brief, evidence: Evidence) -> Iterator[Finding]:
    if brief.hotspot.bound == "memory" and evidence.launches > 1 and not evidence.prepared_bytes:
        yield Finding(
            "fusion",
            "fusion",
            0.3,
            f"Bound by memory, and {evidence.launches} steps pass their results through it.",
            "Fuse the steps, so that intermediate values stay in registers or the cache.",
        )
