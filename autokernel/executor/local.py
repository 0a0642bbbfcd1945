"""Evaluations on this machine, one at a time."""

from concurrent.futures import Future, ThreadPoolExecutor

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.profiling.counters import collect
from autokernel.sandbox.worker import Worker, WorkerError, environment_without_secrets

_LIMIT_S = 3600  # the harness bounds a candidate's steps; this bounds a reference that hangs


class LocalExecutor:
    """The harness has a process of its own, so the references' memory is free again for the final race."""

    slots = 1
    shares_processor = True

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._worker: Worker | None = None
        self._thread = ThreadPoolExecutor(1)

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        return self._thread.submit(self._evaluate, problem, source)

    def count(self, problem: Problem, source: str) -> Future[Counters]:
        return self._thread.submit(collect, problem, source)

    def _evaluate(self, problem: Problem, source: str) -> Evaluation:
        try:
            if self._worker is None or not self._worker.alive:
                self._worker = Worker(
                    "autokernel.executor.host:HarnessHost", env=environment_without_secrets()
                )
            return self._worker.call("evaluate", problem, source, self._target, timeout_s=_LIMIT_S)
        except WorkerError as error:
            raise SetupError(f"The harness failed on {problem.file}: {error}") from error

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._worker is not None:
            self._worker.close()
