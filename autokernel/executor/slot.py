"""One device and its harness. The same class serves on this machine and on a Ray node."""

import threading
from collections.abc import Mapping

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.profile import Hardware
from autokernel.executor.interface import Destination
from autokernel.profiling.counters import collect
from autokernel.sandbox.worker import Worker, WorkerDiedError, WorkerError, environment_without_secrets

_HOST = "autokernel.executor.host:HarnessHost"
_LIMIT_S = 3600  # the harness bounds a candidate's steps; this bounds a reference that hangs
_INVENTORY_S = 300


def surveyor(environment: Mapping[str, str]) -> Worker:
    return Worker("autokernel.executor.surveyor:Surveyor", env=environment_without_secrets(environment))


def inventory(environment: Mapping[str, str]) -> list[Hardware]:
    """The processor, then each GPU that `environment` leaves visible."""
    with surveyor(environment) as worker:
        return worker.call("inventory", timeout_s=_INVENTORY_S)


def free_gpu_bytes(environment: Mapping[str, str]) -> int:
    """Of the first visible GPU."""
    with surveyor(environment) as worker:
        return worker.call("free_gpu_bytes", timeout_s=_INVENTORY_S)


def crashed(how: str, hardware: Hardware | None) -> Evaluation:
    return Evaluation(stage="smoke", reason=f"its worker crashed twice: {how}", hardware=hardware)


class Slot:
    """The harness has a process of its own, so the references' memory is free again for the final race."""

    def __init__(self, destination: Destination, environment: Mapping[str, str]) -> None:
        self.destination = destination
        self.environment = environment_without_secrets(environment)
        self._worker: Worker | None = None
        self._closed = False
        self._starting = threading.Lock()

    def evaluate(self, problem: Problem, source: str) -> Evaluation:
        for _ in range(2):  # the first loss may be the machine's doing
            worker = self._ready()
            try:
                arguments = problem, source, self.destination.device, self.destination.target
                return worker.call("evaluate", *arguments, timeout_s=_LIMIT_S)
            except WorkerDiedError as error:
                how = str(error)
            except SetupError:
                self._forget_gpu()
                raise
            except WorkerError as error:
                self._forget_gpu()
                raise SetupError(f"The harness failed on {problem.file}: {error}") from error
        self._ready()  # a slot that was closed has no verdict to give
        return crashed(f"it {how}", None)

    def count(self, problem: Problem, source: str) -> Counters:
        return collect(problem, source, self.environment)

    def rest(self) -> None:
        """Frees the harness's memory until it is needed again."""
        if self._worker is not None:
            self._worker.close()

    def close(self) -> None:
        with self._starting:
            self._closed = True
        self.rest()

    def _forget_gpu(self) -> None:
        """A reference that failed there may have left a context in which every later one fails."""
        if self.destination.device != "cpu":
            self.rest()

    def _ready(self) -> Worker:
        with self._starting:
            if self._closed:
                raise MachineError("The executor has been closed.")
            if self._worker is None or not self._worker.alive:
                self.rest()
                self._worker = Worker(_HOST, env=self.environment)
            return self._worker
