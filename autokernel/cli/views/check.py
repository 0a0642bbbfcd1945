"""The verdict on one candidate."""

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json
from autokernel.core.evaluation import Evaluation


def show(evaluation: Evaluation, as_json: bool) -> None:
    timing = evaluation.timing
    if as_json:
        return print_json(
            verdict="accept" if evaluation.accepted else "reject",
            stage=evaluation.stage,
            reason=evaluation.reason,
            speedup=timing.speedup if timing else None,
        )
    console = make_console()
    verdict = "Accepted" if evaluation.accepted else f"Rejected at the {evaluation.stage} stage"
    say(console, f"{verdict}: {evaluation.reason}")
    if timing:
        low, high = timing.interval
        say(
            console,
            f"{timing.candidate_ms:.4g} ms against {timing.reference_ms:.4g} ms for the eager reference, "
            f"a speedup of {timing.speedup:.2f}x (95% interval {low:.2f} to {high:.2f}).",
        )
    elif evaluation.accepted:
        say(console, "It is untimed, and has no speedup.")
