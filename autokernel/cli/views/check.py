"""The verdict on one candidate."""

from collections.abc import Iterator

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.measurement import Timing


def show(evaluation: Evaluation, replay: str | None, as_json: bool) -> None:
    timing = evaluation.timing
    if as_json:
        return print_json(
            verdict="accept" if evaluation.accepted else "reject",
            stage=evaluation.stage,
            reason=evaluation.reason,
            speedup=timing.speedup if timing else None,
            replay=replay,
            **evaluation.model_dump(mode="json", exclude={"stage", "reason", "ran"}),
        )
    verdict = "Accepted" if evaluation.accepted else f"Rejected at the {evaluation.stage} stage"
    lines = [f"{verdict}: {evaluation.reason}"]
    if evaluation.evidence:
        lines += _about_kernels(evaluation.evidence)
    if timing:
        lines += _about_time(timing)
    elif evaluation.accepted:
        lines.append("It is untimed, and has no speedup.")
    if replay:
        lines.append(f"Replay it with: {replay}")
    lines += (f"Warning: {warning}" for warning in evaluation.warnings)
    console = make_console()
    for line in lines:
        say(console, line)


def _about_kernels(evidence: Evidence) -> Iterator[str]:
    left = f", and leaves {', '.join(evidence.on_pytorch)} to PyTorch" if evidence.on_pytorch else ""
    kernels = "kernel" if evidence.launches == 1 else "kernels"
    yield f"A call launches {evidence.launches} {evidence.backend} {kernels}{left}."
    for kernel in evidence.resources:
        yield (
            f"  {kernel.name} on {kernel.target}: {kernel.threads} threads, {kernel.registers} registers, "
            f"{kernel.spill_bytes} bytes spilled, {kernel.shared_bytes} bytes of shared memory"
        )


def _about_time(timing: Timing) -> Iterator[str]:
    low, high = timing.interval
    yield (
        f"{timing.candidate_ms:.4g} ms against {timing.reference_ms:.4g} ms for the eager reference, "
        f"a speedup of {timing.speedup:.2f}x (95% interval {low:.2f} to {high:.2f}): "
        f"{'a win' if timing.won else 'no win'}."
    )
    if timing.candidate_peak_bytes is not None and timing.reference_peak_bytes is not None:
        own, other = (each / 2**20 for each in (timing.candidate_peak_bytes, timing.reference_peak_bytes))
        yield f"Peak memory: {own:.3g} MiB against {other:.3g} MiB."
    yield f"Timed forward, with {timing.policy}."
    yield from (f"Warning: {flag}" for flag in timing.flags)
