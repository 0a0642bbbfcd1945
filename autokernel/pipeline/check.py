"""Checks one candidate against one reference, outside any session."""

import contextlib
import tokenize
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.harness.evaluate import Harness
from autokernel.pipeline.setup import require_file
from autokernel.profiling.floor import floor_ms
from autokernel.sandbox.level import announce_containment
from autokernel.store.disk import require_room


def check(
    reference: Path,
    candidate: Path,
    progress: Progress,
    *,
    device: str | None = None,
    target: str | None = None,
    backward: bool = False,
    seed: int = 0,
    case: str | None = None,
) -> Evaluation:
    """Raises SetupError if this machine can give no verdict."""
    require_file(reference)
    require_file(candidate)
    try:
        with tokenize.open(candidate) as file:  # honours a BOM and a coding line, as Python does
            source = file.read()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise SetupError(f"{candidate} is not Python source: {error}. Save it as UTF-8.") from error
    reference = reference.resolve()
    problem = Problem(folder=reference.parent, file=reference.name, device=device)
    announce_containment(progress)
    with progress.step("Checking the candidate"), Harness(target) as harness:
        evaluation = harness.evaluate(
            problem, source, path=candidate, seed=seed, case=case, backward=backward
        )
    if not evaluation.accepted:
        require_room(None, evaluation.reason)
    if not evaluation.ran:
        raise SetupError(
            f"There is no verdict on {candidate}. It was {evaluation.reason}. Check it on a GPU."
        )
    if evaluation.timing and evaluation.timing.won and evaluation.hardware:
        # A machine without a C++ compiler has no ceilings, and the verdict stands without them.
        with progress.step("Measuring the roofline"), contextlib.suppress(SetupError):
            return evaluation.beside_floor(floor_ms(reference, device or evaluation.hardware.device))
    return evaluation
