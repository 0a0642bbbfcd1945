"""What the pipeline needs from whatever runs evaluations."""

from typing import Protocol

from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem


class Executor(Protocol):
    def evaluate(self, problem: Problem, source: str) -> Evaluation:
        """A candidate's crash or hang is a rejection. A fault of the problem or the machine is raised."""

    def close(self) -> None:
        """Ends every worker and frees its memory."""
