"""Takes one candidate through the five stages, and times it."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from autokernel.core.evaluation import Evidence, Stage
from autokernel.core.measurement import Timing
from autokernel.harness.candidate import Candidate, FaultError, HungError, RaisedError, TooSlowError
from autokernel.harness.cases import EXAMPLE, FRESH, TELLING_NAMES, TIMED, Case, Sizes
from autokernel.harness.coverage import Coverage
from autokernel.harness.faults import NO_KERNEL, bitwise_difference, fault_in, on_pytorch
from autokernel.harness.memory import tensors_in
from autokernel.harness.protocol import Job, Manner, Observation
from autokernel.harness.reference import Reference, Trial
from autokernel.harness.shrink import shrink
from autokernel.harness.timekeeper import time_candidate
from autokernel.harness.work import computes, names, repeats
from autokernel.sandbox.worker import WorkerError

_BUILD_S = 60.0
_CALL_S = 20.0
_INTERPRETER_SHARE = 2 / 3  # of a call's time limit, so that a slow call is not taken for a hang
_INTERPRETED_CALL_S = 45.0


class Examination:
    """Each method raises FaultError at the first fault. `stage`, `case` and `doing` then say where."""

    def __init__(self, candidate: Candidate, reference: Reference, job: Job, time_limit_s: float) -> None:
        self._candidate, self._reference, self._job = candidate, reference, job
        self._time_limit_s, self._patience_s = time_limit_s, _BUILD_S
        self.coverage = Coverage(tuple(reference.cases))
        self.stage: Stage = "smoke"
        self.case: Case | None = None
        self.doing = "loading the candidate"
        self.passed: set[Case] = set()
        self.outside = self.too_slow = 0  # cases that the reference refuses, or that the interpreter left
        self.warnings: list[str] = []

    def turn_to(self, stage: Stage, doing: str) -> None:
        """For a step that is no case."""
        self.stage, self.case, self.doing = stage, None, doing

    def load(self) -> None:
        self._candidate.load(self._job, self._time_limit_s)
        self._check_surroundings()

    def smoke(self) -> Evidence:
        self._fit_coverage()
        example = self.coverage.example
        # Two calls on different inputs tell constants from what a kernel computes.
        if trial := self._reference.trial(fresh := self.coverage.at_size(FRESH)):
            self._call(fresh, trial, closely=True)
        seen = self._check(example, closely=True)
        evidence = self._candidate.ask("evidence", seconds=_CALL_S)
        if not isinstance(evidence, Evidence):
            raise FaultError(NO_KERNEL)
        self._check_surroundings()
        if repeats(seen.operations, self._reference.operations) or self._kernels_add_nothing(seen):
            self.turn_to("smoke", example.description)
            raise FaultError(f"PyTorch does the work ({on_pytorch(seen)}), and its own kernels add nothing")
        left = names(each for each in seen.operations if computes([each]))
        return evidence.model_copy(update={"on_pytorch": left})

    def other_stages(self) -> None:
        for case in self.coverage.cases:
            self.examine(case)
        self._check_surroundings()

    def examine(self, case: Case) -> None:
        if self._reference.trial(case) is None:
            if not case.repeats:
                self.outside += 1
                return
            case = replace(self.coverage.example, stage=case.stage, repeats=case.repeats)  # all it accepts
        try:
            first = self._check(case)
            for order in (1, -1)[: case.repeats]:
                again = self._check(case, order=order)
                if self._reference.is_exactly_repeatable and (
                    fault := bitwise_difference(first.outputs, again.outputs)
                ):
                    raise FaultError(fault)
        except TooSlowError:
            self.too_slow += 1
        except RaisedError as error:
            if 0 not in dict(case.sizes).values():
                raise
            self.warnings.append(f"It refuses an empty input ({case.spelled_sizes}): {str(error)[:200]}")

    def time(self) -> Timing:
        self.turn_to("determinism", "timing")
        reference = self._reference
        trials = [reference.example, reference.trial(TIMED) or reference.example]  # values that it never met
        self._candidate.use_weights(False, self._patience_s)

        def ask(method: str, *args: object) -> Any:
            return self._candidate.ask("race", method, *args, seconds=self._time_limit_s)

        try:
            timing, results = time_candidate(ask, [each.inputs for each in trials], reference.contender())
        except WorkerError as error:
            raise FaultError(str(error)) from error
        if reference.call_plan.changes_weights:  # each timed call has moved them on
            self._candidate.use_weights(False, self._patience_s, again=True)
            self._check(EXAMPLE)
        else:
            for trial, result in zip(trials, results, strict=True):
                expectation, devices = trial.expectation.forward_only(), trial.expectation.devices
                if fault := expectation.mismatch(result if isinstance(result, dict) else {}, devices):
                    raise FaultError(f"after many calls, {fault}")
        self._check_surroundings()
        return reference.leader.rank(ask, timing) if self._job.device == "cpu" else timing

    def smaller_failure(self, error: FaultError) -> str:
        """A sentence on the smallest shape found on which the failing case fails too, or nothing."""
        case, spoilt = self.case, self._job.device != "cpu"  # an illegal access spoils a GPU's context
        if case is None or case.stage == "determinism" or isinstance(error, HungError):
            return ""

        def fault_at(sizes: Sizes) -> str | None:
            nonlocal error
            if self._reference.trial(smaller := case.resized(sizes), keep=False) is None:
                return None
            try:
                if not self._candidate.alive or (spoilt and isinstance(error, RaisedError)):
                    self._candidate.restart()
                    self._candidate.load(self._job, self._time_limit_s)
                with contextlib.suppress(TooSlowError):
                    self._check(smaller)
            except FaultError as found:
                error = found
                return str(found)
            return None

        if smallest := shrink(self._reference.axes.sizes | dict(case.sizes), fault_at):
            smaller = case.resized(smallest[0])
            return f"\nIt also fails at {smaller.spelled_sizes} (--case {smaller.id}): {smallest[1][:400]}"
        return ""

    def _fit_coverage(self) -> None:
        """Runs the example, and cuts the rest down to what the interpreter can do."""
        call_s, finished = self._probe()
        axes = self._reference.axes
        if self.coverage.excess(call_s) > 1 and axes.sizes:
            smaller = self.coverage.on_smaller_shapes(axes, call_s)
            if self._reference.trial(smaller.example):
                self.coverage = smaller
                call_s, finished = self._probe()
        if finished and self.coverage.excess(call_s) <= 1:
            return
        whole, example = self.coverage, self.coverage.example
        self.coverage = whole.on_a_sample(call_s, finished)
        trial = self._trial(example)
        seen = self._call(example, trial)
        blanks = [output.isnan() for output in tensors_in(seen.outputs)]
        # A later kernel, or a sum by atomics, would build on the programs that were left out.
        telling = seen.launches == 1 and not seen.used_atomics and all(blank.any() for blank in blanks)
        passes = fault_in(seen, example, trial, sampled=True) is None
        if any(blank.all() for blank in blanks) or not (passes or (telling and not finished)):
            if not finished:
                raise TooSlowError(call_s)
            self.coverage = whole.on_fewer_cases()

    def _probe(self) -> tuple[float, bool]:
        start = time.perf_counter()
        try:
            return self._check(self.coverage.example, closely=True).interpreted_s, True
        except TooSlowError as error:
            return error.seconds, False
        finally:
            # A candidate that builds at its first call may build again for each shape.
            self._patience_s = _CALL_S + 10 * (time.perf_counter() - start)

    def _kernels_add_nothing(self, seen: Observation) -> bool:
        """On one input an honest kernel may, such as a ReLU on positive values. So try others."""
        if not seen.all_from_pytorch:
            return False
        cases = [case for case in self._reference.cases if case.name in TELLING_NAMES]
        trials = {
            case: trial
            for case in map(self.coverage.at_size, cases)
            if (trial := self._reference.trial(case))
        }
        verdicts = [self._call(case, trial, closely=True).all_from_pytorch for case, trial in trials.items()]
        return all(verdicts[1:])  # the first meets the re-drawn weights

    def _check(self, case: Case, **manner: Any) -> Observation:
        trial = self._trial(case)
        seen = self._call(case, trial, **manner)
        if fault := fault_in(seen, case, trial, sampled=self.coverage.programs is not None):
            raise FaultError(fault)
        self.passed.add(case)
        return seen

    def _trial(self, case: Case) -> Trial:
        trial = self._reference.trial(case)
        assert trial is not None
        return trial

    def _call(self, case: Case, trial: Trial, **options: Any) -> Observation:
        self.stage, self.case, self.doing = case.stage, case, trial.title
        seconds = min(self._time_limit_s, self._patience_s + 500 * trial.seconds)
        self._candidate.use_weights(case.new_weights, seconds)
        manner = Manner(
            same_addresses=case.same_addresses,
            seconds=min(_INTERPRETED_CALL_S, _INTERPRETER_SHARE * seconds),
            programs=self.coverage.programs,
            **options,
        )
        seen = self._candidate.ask("run", trial.inputs, manner, seconds=seconds)
        if not isinstance(seen, Observation):
            raise FaultError("answered in place of the harness")
        return seen

    def _check_surroundings(self) -> None:
        if change := self._candidate.ask("changed_surroundings", seconds=_CALL_S):
            self.turn_to(self.stage, "the process around it")
            raise FaultError(change)
