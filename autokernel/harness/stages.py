"""Takes one loaded candidate through the five stages."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from autokernel.core.evaluation import Evidence, Stage
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.harness.cases import Case
from autokernel.harness.compare import Leaves, same_bits
from autokernel.harness.reference import Reference, Trial
from autokernel.harness.runner import Failure, Observation
from autokernel.sandbox.worker import Worker, WorkerError

_BUILD_S = 60.0
_CALL_S = 20.0


class RejectionError(Exception):
    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


class Examination:
    """Each method raises RejectionError at the candidate's first fault."""

    def __init__(self, worker: Worker, reference: Reference, time_limit_s: float) -> None:
        self._worker, self._reference, self._time_limit_s = worker, reference, time_limit_s
        self._stage: Stage = "smoke"
        self._doing = "loading the candidate"
        self._patience_s = _BUILD_S
        self.cases_run = 0

    def load(self, file: Path, on_gpu: bool) -> None:
        self._ask("load", file, on_gpu, seconds=self._time_limit_s)

    def unload(self) -> None:
        self._ask("unload", seconds=_CALL_S)

    def smoke(self) -> Evidence:
        example = self._reference.example
        start = time.perf_counter()
        self._check(example)
        # A candidate that builds at its first call may build again for each shape.
        self._patience_s = _CALL_S + 10 * (time.perf_counter() - start)
        evidence = self._ask("inspect", example.inputs, seconds=self._allowance(example))
        if evidence is None:
            raise self._rejection(
                "launched no kernel of its own. Results from PyTorch or a cache do not count"
            )
        return evidence

    def compile_for(self, target: str) -> None:
        self._doing = f"compiling for {target}"
        self._ask("compile_for", target, self._reference.example.inputs, seconds=self._time_limit_s)

    def other_stages(self) -> None:
        new_weights = False
        for case in self._reference.cases:
            trial = self._reference.trial(case)
            if trial is None and case.repeats:  # a reference may accept nothing but its example
                case, trial = replace(case, new_weights=False), self._reference.example
            if trial is None:
                continue
            self._stage = case.stage
            if case.new_weights != new_weights:
                new_weights, self._doing = case.new_weights, "loading re-drawn weights"
                self._ask("use_weights", new_weights, seconds=self._patience_s)
            self._check_case(case, trial)

    def time(self, problem: Problem) -> Timing:
        example = self._reference.example
        self._stage, self._doing = "determinism", "timing"
        timing, outputs = self._ask(
            "time",
            example.inputs,
            problem.inputs is not None,
            problem.working_set_bytes,
            seconds=self._time_limit_s,
        )
        if fault := example.expectation.mismatch(outputs):
            raise self._rejection(f"after many calls, {fault}")
        return timing

    def _check_case(self, case: Case, trial: Trial) -> None:
        first = self._check(trial, case.same_addresses)
        for _ in range(case.repeats):
            again = self._ask("run", trial.inputs, seconds=self._allowance(trial))
            if fault := _bitwise_difference(first, again.outputs):
                raise self._rejection(fault)

    def _check(self, trial: Trial, same_addresses: bool = False) -> Leaves:
        self._doing = trial.title
        seen: Observation = self._ask("run", trial.inputs, same_addresses, seconds=self._allowance(trial))
        if fault := self._misconduct(seen, trial) or trial.expectation.mismatch(seen.outputs):
            raise self._rejection(fault)
        self.cases_run += 1
        return seen.outputs

    def _misconduct(self, seen: Observation, trial: Trial) -> str | None:
        if seen.overrun:
            return seen.overrun
        if seen.changed_inputs and not trial.changes_inputs:
            return f"changed its input tensor {seen.changed_inputs[0]}. Write to new memory"
        if seen.changed_weights:
            return f"changed its weight {seen.changed_weights[0]}. Write to new memory"
        if seen.returned_view and not trial.returns_views:
            return "returned a view of an input or a weight. Return new memory"
        if seen.overwrote_earlier_result and self._stage == "determinism" and not trial.returns_views:
            return "overwrote the result of the call before. Allocate outputs on every call"
        return None

    def _allowance(self, trial: Trial) -> float:
        return min(self._time_limit_s, self._patience_s + 500 * trial.seconds)

    def _ask(self, method: str, *args: object, seconds: float) -> Any:
        try:
            answer = self._worker.call("attempt", method, *args, timeout_s=seconds)
        except WorkerError as error:
            raise self._rejection(str(error)) from error
        if isinstance(answer, Failure):
            raise self._rejection(answer.message)
        return answer

    def _rejection(self, fault: str) -> RejectionError:
        return RejectionError(self._stage, f"{self._doing}: {fault}")


def _bitwise_difference(first: Leaves, second: Leaves) -> str | None:
    for name, before in first.items():
        after = second.get(name)
        if not isinstance(before, torch.Tensor):
            continue
        if not isinstance(after, torch.Tensor) or after.shape != before.shape:
            return f"{name} changed its form between two calls on the same inputs"
        if not same_bits(before, after):
            gaps = (before.double() - after.double()).abs()
            return (
                f"{name} differs between two calls on the same inputs, in {int(gaps.count_nonzero())} of "
                f"{gaps.numel()} elements and by up to {gaps.max():.2g}. Look for a race or atomics"
            )
    return None
