"""Turns an evaluation into one fault or one bottleneck, and into the evidence that an LLM judge reads."""

from collections.abc import Iterator
from typing import NamedTuple

from autokernel.agents.diagnosis import compiled, counters
from autokernel.agents.diagnosis.faults import name_fault
from autokernel.agents.diagnosis.finding import BOUND_WEIGHT, Finding, worst_first
from autokernel.agents.roles import Attempt, Brief
from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Evidence
from autokernel.core.measurement import Counters, Timing

__all__ = ["bottlenecks", "evidence_text", "name_bottleneck", "name_fault", "roofline"]

_AT_ROOFLINE = 0.9
_MOST_KERNELS = 4
_MOST_FINDINGS = 3


class Roofline(NamedTuple):
    """Where a timed candidate stands. The work counted is the region's, whatever the candidate does."""

    flops_per_s: float
    bytes_per_s: float
    reached: float  # the floor's time over the candidate's


def roofline(brief: Brief, timing: Timing) -> Roofline:
    hotspot, seconds = brief.hotspot, timing.candidate_ms / 1e3
    return Roofline(hotspot.flops / seconds, hotspot.bytes / seconds, hotspot.floor_ms / timing.candidate_ms)


def name_bottleneck(brief: Brief, attempt: Attempt) -> Advice:
    found = _findings(brief, attempt)
    if not found:
        return Advice(
            kind="optimise",
            finding="It was not timed on this machine, so no bottleneck was measured.",
            remedy="Keep launches few, and read each input once.",
        )
    caveat = "" if attempt.evaluation.timing else "It was not timed. From the compiler's report: "
    return Advice(
        kind="optimise", finding=caveat + found[0].text, remedy=found[0].remedy, concern=found[0].concern
    )


def bottlenecks(brief: Brief, attempt: Attempt) -> tuple[str, ...]:
    """Tags by which to look up playbook entries, the worst first."""
    found = _findings(brief, attempt)[:_MOST_FINDINGS]
    return tuple(dict.fromkeys([*(each.tag for each in found), *(each.concern for each in found[:1])]))


def evidence_text(brief: Brief, attempt: Attempt) -> str:
    """All that was measured of a candidate that was not rejected, as a Markdown list."""
    timing, evidence, lines = attempt.evaluation.timing, attempt.evaluation.evidence, list[str]()
    if attempt.evaluation.rejected:
        return ""
    if timing:
        lines += _timing_lines(brief, timing)
    if evidence:
        lines += _evidence_lines(evidence)
    if attempt.counters:
        lines += _counter_lines(attempt.counters)
    if suspects := [finding.text for finding in _findings(brief, attempt)[:_MOST_FINDINGS]]:
        lines.append(_nested("What fixed rules suspect, the worst first:", suspects))
    return "".join(f"- {line}\n" for line in lines)


def _findings(brief: Brief, attempt: Attempt) -> list[Finding]:
    timing, evidence = attempt.evaluation.timing, attempt.evaluation.evidence
    found = [*counters.findings(attempt.counters.launches)] if attempt.counters else []
    counted = bool(found)
    if evidence and evidence.backend != "cpp":
        found += compiled.between_launches(brief, timing, evidence)
        for kernel in () if counted else evidence.resources:
            found += compiled.in_kernel(brief, kernel)
    elif evidence and timing:
        found += compiled.on_cpu(brief, timing, evidence)
    if timing and roofline(brief, timing).reached >= _AT_ROOFLINE:
        floor_ms = brief.hotspot.floor_ms
        text = f"At the roofline: {timing.candidate_ms:.3g} ms, where the floor is {floor_ms:.3g} ms."
        remedy = "Little is left to gain. Only less work or less traffic can help."
        return [Finding("roofline", "fusion", 1, text, remedy)]
    if timing and not counted:
        found.append(_bound(brief, roofline(brief, timing)))
    return worst_first(found)


def _bound(brief: Brief, position: Roofline) -> Finding:
    if brief.hotspot.bound == "compute":
        return Finding(
            "compute",
            "compute",
            BOUND_WEIGHT,
            f"Bound by arithmetic, at {position.flops_per_s / 1e9:.0f} of "
            f"{brief.ceilings.flops_per_s / 1e9:.0f} GFLOP/s.",
            "Try tiles that reuse each loaded value more often and divide evenly among the threads.",
        )
    return Finding(
        "bandwidth",
        "memory",
        BOUND_WEIGHT,
        f"Bound by memory, at {position.bytes_per_s / 1e9:.4g} GB/s: {position.reached:.0%} of the roofline.",
        "Read each byte once and in order, and prefetch what is streamed.",
    )


def _timing_lines(brief: Brief, timing: Timing) -> Iterator[str]:
    position = roofline(brief, timing)
    yield (
        f"It achieves {position.flops_per_s / 1e9:.0f} GFLOP/s and {position.bytes_per_s / 1e9:.4g} GB/s: "
        f"{position.reached:.0%} of the roofline."
    )
    if timing.candidate_peak_bytes is not None:
        yield f"Peak memory: {timing.candidate_peak_bytes} bytes; eager's is {timing.reference_peak_bytes}."
    yield from (f"The timer doubts the figure: {flag}." for flag in timing.flags)


def _evidence_lines(evidence: Evidence) -> Iterator[str]:
    yield f"Kernel steps per call: {evidence.launches}. Prepared weights: {evidence.prepared_bytes} bytes."
    if evidence.on_pytorch:
        yield f"Left to PyTorch: {', '.join(evidence.on_pytorch)}."
    if evidence.backend == "cpp":
        yield (
            f"In the machine code, the widest arithmetic has {evidence.vector_bits} bits, the most "
            f"accumulators in one loop are {evidence.accumulators}, and there is "
            f"{'' if evidence.prefetches else 'no '}prefetching."
        )
    if evidence.vectoriser:
        yield _nested("The compiler's vectoriser:", evidence.vectoriser.splitlines())
    yield from map(compiled.describe, evidence.resources[: 2 * _MOST_KERNELS])


def _counter_lines(found: Counters) -> Iterator[str]:
    for launch, share in counters.by_time(found.launches)[:_MOST_KERNELS]:
        yield _nested(f"Nsight Compute on {launch.name}, {share:.0%} of the kernels' time:", launch.facts())


def _nested(title: str, lines: list[str]) -> str:
    return "\n  - ".join([title, *lines])
