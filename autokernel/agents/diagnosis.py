"""Rules that turn an evaluation into one fault or one bottleneck."""

import re
from typing import NamedTuple

from autokernel.agents.roles import Attempt, Brief
from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Evaluation, Evidence, Stage
from autokernel.core.knob import Concern
from autokernel.core.measurement import Timing

_AT_ROOFLINE = 0.9
_SHORT_STEP_MS = 0.01  # around what it costs to wake a team of threads and wait for it
_ENOUGH_ACCUMULATORS = 8  # two multiply-add units with a latency of four cycles
_VECTOR_BITS = {"AVX512": 512, "AVX2": 256}  # 128 elsewhere

_REMEDY_BY_SYMPTOM = {
    r"did not finish": "Look for a loop that never ends, or a wait that some thread never reaches.",
    r"crashed \(": "Check every index against its buffer's size, above all in the last tile and thread.",
    r"used more than .* of memory": "Work tile by tile in small scratch buffers.",
    r"[Ee]rror: ": "Mend the first error that the message names.",
}
_REMEDY_BY_STAGE: dict[Stage | None, str] = {
    "smoke": "Follow the reference step by step: arguments, strides, order of operations and results.",
    "shapes": "Handle sizes that are no multiple of the tile or the vector, and fewer rows than threads.",
    "stability": "Subtract the maximum before exp, centre before squaring, and keep full precision.",
    "determinism": "Give each output element to one thread, and write all scratch before reading it.",
    "edges": "Treat zeros, infinities, NaN and masked rows as the reference does.",
}


class Roofline(NamedTuple):
    """Where a timed candidate stands. The work counted is the region's, whatever the candidate does."""

    flops_per_s: float
    bytes_per_s: float
    reached: float  # the floor's time over the candidate's


def roofline(brief: Brief, timing: Timing) -> Roofline:
    hotspot, seconds = brief.hotspot, timing.candidate_ms / 1e3
    return Roofline(hotspot.flops / seconds, hotspot.bytes / seconds, hotspot.floor_ms / timing.candidate_ms)


def name_fault(evaluation: Evaluation) -> Advice:
    remedies = (text for symptom, text in _REMEDY_BY_SYMPTOM.items() if re.search(symptom, evaluation.reason))
    return Advice(
        kind="repair",
        finding=f"Rejected at the {evaluation.stage} stage: {_telling_line(evaluation.reason)}",
        remedy=next(remedies, _REMEDY_BY_STAGE[evaluation.stage]),
    )


def name_bottleneck(brief: Brief, attempt: Attempt) -> Advice:
    evaluation = attempt.evaluation
    timing, evidence = evaluation.timing, evaluation.evidence
    if timing is None:
        return _optimise(
            None,
            "Correct, but not timed on this machine, so no bottleneck was measured.",
            "Keep launches few, and read each input once.",
        )
    position = roofline(brief, timing)
    if position.reached >= _AT_ROOFLINE:
        return _optimise(
            "fusion",
            f"At the roofline: {timing.candidate_ms:.3g} ms, where the floor is "
            f"{brief.hotspot.floor_ms:.3g} ms.",
            "Little is left to gain. Only less work or less traffic can help.",
        )
    if evidence and evidence.backend == "cpp" and (advice := _flaw_in_native_code(brief, timing, evidence)):
        return advice
    if brief.hotspot.bound == "compute":
        return _optimise(
            "compute",
            f"Bound by arithmetic, at {position.flops_per_s / 1e9:.3g} of "
            f"{brief.ceilings.flops_per_s / 1e9:.3g} GFLOP/s.",
            "Try tiles that reuse each loaded value more often and divide evenly among the threads.",
        )
    return _optimise(
        "memory",
        f"Bound by memory, at {position.bytes_per_s / 1e9:.3g} GB/s: {position.reached:.0%} of the roofline.",
        "Read each byte once and in order, and prefetch what is streamed.",
    )


def _flaw_in_native_code(brief: Brief, timing: Timing, evidence: Evidence) -> Advice | None:
    step_ms = timing.candidate_ms / max(1, evidence.launches)
    if step_ms < _SHORT_STEP_MS and evidence.launches > 1:
        return _optimise(
            "fusion",
            f"{evidence.launches} steps average {step_ms * 1e3:.2g} us: little more than the waits between.",
            "Fuse neighbouring steps.",
        )
    if step_ms < _SHORT_STEP_MS and brief.hardware.threads > 1:
        return _optimise(
            "threading",
            f"The call takes {step_ms * 1e3:.2g} us: little more than waking the threads.",
            "Use fewer threads.",
        )
    width = _VECTOR_BITS.get(brief.hardware.vector_isa.upper(), 128)
    if evidence.vector_bits < width:
        return _optimise(
            "compute",
            f"The machine code does not use this CPU's {width}-bit vectors.",
            "Write the inner loops with full-width vectors along the contiguous axis.",
        )
    if brief.hotspot.bound == "compute" and 0 < evidence.accumulators < _ENOUGH_ACCUMULATORS:
        return _optimise(
            "compute",
            f"No loop has more than {evidence.accumulators} accumulators, too few to hide their latency.",
            f"Use a register tile of at least {_ENOUGH_ACCUMULATORS} independent accumulators.",
        )
    if brief.hotspot.bound == "memory" and evidence.launches > 1 and not evidence.prepared_bytes:
        return _optimise(
            "fusion",
            f"Bound by memory, and {evidence.launches} steps pass their results through it.",
            "Fuse the steps, so that intermediate values stay in registers or the cache.",
        )
    return None


def _optimise(concern: Concern | None, finding: str, remedy: str) -> Advice:
    return Advice(kind="optimise", finding=finding, remedy=remedy, concern=concern)


def _telling_line(reason: str) -> str:
    """The first error of a compiler's output or a traceback, or else the first line."""
    lines = reason.strip().splitlines() or [""]
    errors = (line for line in lines if re.search(r"[Ee]rror: .*[^:\s]\s*$", line))
    return next(errors, lines[0]).strip()[:300]
