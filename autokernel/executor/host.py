"""The worker's side of an executor."""

import functools

from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.harness.evaluate import Harness


class HarnessHost:
    def __init__(self) -> None:
        self._harness_for = functools.cache(Harness)

    def evaluate(self, problem: Problem, source: str, target: str | None) -> Evaluation:
        return self._harness_for(target).evaluate(problem, source)
