"""Checks one candidate against one reference, outside any session."""

import tokenize
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.harness.evaluate import Harness
from autokernel.pipeline.setup import require_file
from autokernel.store.disk import require_room


def check(reference: Path, candidate: Path, progress: Progress) -> Evaluation:
    require_file(reference)
    require_file(candidate)
    try:
        with tokenize.open(candidate) as file:  # honours a BOM and a coding line, as Python does
            source = file.read()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise SetupError(f"{candidate} is not Python source: {error}. Save it as UTF-8.") from error
    reference = reference.resolve()
    problem = Problem(folder=reference.parent, file=reference.name)
    with progress.step("Checking the candidate"), Harness() as harness:
        evaluation = harness.evaluate(problem, source, path=candidate.resolve())
    if not evaluation.accepted:
        require_room(None, evaluation.reason)
    return evaluation
