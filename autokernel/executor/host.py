"""The process that holds a slot's harness."""

import functools

import torch

from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.profile import Hardware
from autokernel.harness.evaluate import Harness
from autokernel.harness.hardware import describe_hardware


class HarnessHost:
    def __init__(self) -> None:
        self._harness_for = functools.cache(Harness)

    def evaluate(self, problem: Problem, source: str, device: str, target: str | None) -> Evaluation:
        return self._harness_for(target).evaluate(problem.model_copy(update={"device": device}), source)

    def free_gpu_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def inventory(self) -> list[Hardware]:
        """The processor, then each visible GPU."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        return [describe_hardware(torch.device(name)) for name in ("cpu", *(f"cuda:{gpu}" for gpu in gpus))]
