"""What the pipeline needs from whatever holds the device."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.profile import Hardware

SUBMISSIONS_PER_DEVICE = 2  # on a cluster, one is built while the other is timed


class Destination(NamedTuple):
    """What a session's kernels are for."""

    device: str = "cpu"  # as in a Placement
    target: str | None = None  # the GPU to compile for, where there is none to run on
    preferred: Hardware | None = None  # chosen if there is a choice: the session's measurements hold there


class Job(NamedTuple):
    """A call of `function(*arguments, progress)` beside the device.

    Paths in the arguments and in the result may be inside records, tuples, lists and dictionaries.
    """

    title: str
    function: Callable[..., Any]  # a module's own function
    arguments: tuple[Any, ...]
    model_path: Path | None = None  # it reads this file, and the local files which that one uses
    writes: Path | None = None  # an empty folder that it fills


class Executor(Protocol):
    @property
    def has_gpu(self) -> bool:
        """Whether the device "auto" is a GPU."""

    def aim(self, destination: Destination) -> None:
        """Comes before any work. From here on, everything runs on one kind of hardware."""

    @property
    def ready(self) -> bool:
        """Whether a fitting device has been found. If not, work waits for one."""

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

    def run(self, job: Job) -> Any:
        """Waits for the job's result. Nothing else may be under way."""

    def close(self) -> None:
        """Ends every worker and frees its memory, without waiting for what is under way."""
