"""The way from one candidate's source to its evaluation, on a machine with or without the GPU it wants."""

import re
from dataclasses import replace
from typing import Any

from autokernel.backends import cuda, require
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.harness.candidate import (
    Candidate,
    FaultError,
    HungError,
    NeedsGpuError,
    NotRunError,
    RaisedError,
    Source,
)
from autokernel.harness.cases import EXAMPLE, Case
from autokernel.harness.compare import form_of
from autokernel.harness.degenerate import warnings_about
from autokernel.harness.faults import NO_KERNEL
from autokernel.harness.protocol import Compiled, Job
from autokernel.harness.reference import Reference
from autokernel.harness.sanitizer import find_sanitizer, sanitize
from autokernel.harness.stages import Examination

_USUAL_TARGET = "sm_90"
_OWN_BUILD_S = 280.0  # torch's headers take nvcc a minute or more
_ASKS_FOR_A_GPU = re.compile(r"(?<![/\w])(is_)?cuda\b|NVIDIA driver", re.IGNORECASE)


class Verdict:
    def __init__(
        self, problem: Problem, reference: Reference, candidate: Candidate, target: str | None, limit_s: float
    ) -> None:
        self._reference, self._candidate, self._target, self._limit_s = reference, candidate, target, limit_s
        self._source: Source = candidate.source
        self._on_cpu = reference.device.type == "cpu"
        self._job = Job(
            problem.path.resolve(),
            str(reference.device),
            reference.states,
            reference.call_plan,
            is_region=problem.inputs is not None,
            working_set_bytes=problem.working_set_bytes,
        )
        self._exam = Examination(candidate, reference, self._job, limit_s)

    def reach(self, first: Case | None, timed: bool) -> Evaluation:
        try:
            try:
                evaluation = self._examine(first, timed)
            except NotRunError as cause:
                evaluation = self._only_compile(cause)
        except FaultError as fault:
            exam = self._exam
            stage, case, reason = exam.stage, exam.case, f"{exam.doing}: {fault}"
            reason += exam.smaller_failure(fault)
            evaluation = Evaluation(stage=stage, reason=reason, case=case.id if case else None)
        warnings = [*self._exam.warnings, *warnings_about(self._reference)]
        warnings += self._reference.caveats
        return evaluation.model_copy(update={"warnings": tuple(warnings)})

    def _examine(self, first: Case | None, timed: bool) -> Evaluation:
        if self._on_cpu and cuda.builds_its_own(self._source.text):
            return self._compile_own_cuda()
        evidence = self._begin(first)
        exam = self._exam
        interpreted = self._on_cpu and evidence.backend == "triton"
        if interpreted and self._target:
            evidence = evidence.model_copy(update={"resources": self._compile(self._target).resources})
        exam.other_stages()
        notes = [f"passed {len(exam.passed)} cases in five stages"]
        if exam.outside:
            notes[0] += f" ({exam.outside} more lie outside what the reference accepts)"
        if exam.outside > len(exam.passed):
            exam.warnings.append(
                "The reference refuses most drawn inputs, so this verdict rests on few cases."
            )
        if self._reference.call_plan.parameters is not None:
            notes[0] += ", gradients included"
        timing = None
        if interpreted:
            notes += ["untimed, because it ran in Triton's interpreter", *exam.coverage.notes]
            notes += [f"{exam.too_slow} cases were too slow for it"] if exam.too_slow else []
            notes += ["the CPU stood in for the GPU that it asks for"] if self._job.as_if_on_gpu else []
            notes += [f"compiled for {self._target}"] if self._target else []
        elif timed:
            timing = exam.time()
            notes += self._sanitize(timing)
        return Evaluation(stage=None, reason="; ".join(notes), timing=timing, evidence=evidence)

    def _begin(self, first: Case | None) -> Evidence:
        """The smoke stage, and the case that is to be replayed."""
        exam = self._exam
        # A shrunk case stands alone. The others may need the calls that came before them.
        is_planned = first in (EXAMPLE, *self._reference.cases)
        try:
            exam.load()
            if first and not is_planned:
                exam.examine(first)
            evidence = exam.smoke()
        except FaultError as fault:
            raised = isinstance(fault, RaisedError) and _ASKS_FOR_A_GPU.search(str(fault))
            idle = str(fault).startswith(NO_KERNEL) and "is_cuda" in self._source.text
            if not (self._on_cpu and "triton" in self._source.text and (raised or idle)):
                raise
            if not self._job.as_if_on_gpu:
                self._job = replace(self._job, as_if_on_gpu=True)
                self._candidate.restart()
                self._exam = Examination(self._candidate, self._reference, self._job, self._limit_s)
                return self._begin(first)
            if raised:
                self._target = None  # it would raise there too
                raise NotRunError(f"it insists on a GPU, and {fault}") from fault
            raise
        if first and is_planned and first.stage != "determinism":
            exam.examine(first)
        return evidence

    def _sanitize(self, timing: Timing) -> list[str]:
        """The tool takes many seconds, so it sees only a problem's fastest candidate so far."""
        is_winner = timing.won and timing.speedup > self._reference.best_speedup
        if self._on_cpu or not is_winner or not (tool := find_sanitizer()):
            return []
        self._exam.turn_to("edges", "compute-sanitizer, on the example inputs")
        trouble = sanitize(tool, self._source, self._job, self._reference.example.inputs, self._limit_s)
        self._reference.best_speedup = timing.speedup
        self._exam.warnings += [trouble] if trouble else []
        return [] if trouble else ["compute-sanitizer found no invalid access"]

    def _only_compile(self, cause: NotRunError) -> Evaluation:
        target = self._target
        if isinstance(cause, NeedsGpuError):
            try:
                require("cuda", target := target or _USUAL_TARGET)
            except SetupError as error:
                return _not_run(f"{cause}. {str(error).rstrip('.')}")
        return _not_run(str(cause), target, self._compile(target) if target else None)

    def _compile(self, target: str) -> Evidence:
        example = self._reference.example
        compiled = self._ask_compiler("compile_for", target, self._limit_s)
        if not isinstance(compiled, Compiled) or compiled.evidence is None:
            raise FaultError(NO_KERNEL)
        for name, answer in example.expectation.answers.items():
            if (found := compiled.forms.get(name, "missing")) != form_of(answer):
                raise FaultError(f"{name} is {found}, but the reference gives {form_of(answer)}")
        return compiled.evidence

    def _compile_own_cuda(self) -> Evaluation:
        target, cause = self._target or _USUAL_TARGET, "the CUDA code that it builds needs an NVIDIA GPU"
        try:
            answer = self._ask_compiler("compile_own_cuda", target, _OWN_BUILD_S)
        except HungError as error:
            answer = f"Its build {error}"
        if isinstance(answer, Evidence):
            return _not_run(cause, target, answer)
        return _not_run(f"{cause}. {str(answer).rstrip('.')}")

    def _ask_compiler(self, method: str, target: str, seconds: float) -> Any:
        self._exam.turn_to("smoke", f"compiling for {target}")
        with Candidate(self._source, interpret=False, projects=[self._job.reference.parent]) as compiler:
            compiler.prepare(self._job)
            return compiler.ask(method, target, self._reference.example.inputs, seconds=seconds)


def _not_run(cause: str, target: str | None = None, evidence: Evidence | None = None) -> Evaluation:
    compiled = f"compiled for {target}, and " if evidence else ""
    return Evaluation(stage=None, ran=False, reason=f"{compiled}not run: {cause}", evidence=evidence)
