"""Evaluations on this machine, one at a time."""

from contextlib import ExitStack

from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.harness.evaluate import Harness


class LocalExecutor:
    def __init__(self, target: str | None) -> None:
        self._resources = ExitStack()
        self._harness = self._resources.enter_context(Harness(target))

    def evaluate(self, problem: Problem, source: str) -> Evaluation:
        return self._harness.evaluate(problem, source)

    def close(self) -> None:
        self._resources.close()
        del self._harness  # its reference outputs would crowd the final race
