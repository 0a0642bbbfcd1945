"""What the pipeline needs from whatever holds the device."""

from concurrent.futures import Future
from typing import Protocol

from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem


class Executor(Protocol):
    @property
    def slots(self) -> int:
        """How many submissions it takes to keep it busy. More may be made: they wait."""

    @property
    def shares_processor(self) -> bool:
        """Whether work in the caller's process would disturb a timing."""

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        """A candidate's crash or hang is a rejection. A fault of the problem or the machine is raised."""

    def count(self, problem: Problem, source: str) -> Future[Counters]:
        """Nsight Compute's counters for an accepted candidate."""

    def close(self) -> None:
        """Ends every worker and frees its memory, without waiting for what is under way."""
