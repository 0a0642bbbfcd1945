"""The process that holds a slot's harness."""

import functools

from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.harness.evaluate import Harness


class HarnessHost:
    def __init__(self) -> None:
        self._harness_for = functools.cache(Harness)

    def evaluate(self, problem: Problem, source: str, device: str, target: str | None) -> Evaluation:
        return self._harness_for(target).evaluate(problem.model_copy(update={"device": device}), source)
