"""The harness: five stages of checks, then timing."""

from pathlib import Path
from typing import Any, Self

import torch

from autokernel.backends import cuda, require, targets
from autokernel.capture.placement import resolve
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.problem import Problem
from autokernel.core.profile import Placement
from autokernel.core.record import digest
from autokernel.harness import cases
from autokernel.harness.candidate import Candidate, FaultError, NeedsGpuError, NotRunError, Source
from autokernel.harness.compare import form_of
from autokernel.harness.degenerate import warnings_about
from autokernel.harness.hardware import describe_hardware
from autokernel.harness.protocol import Compiled, Job
from autokernel.harness.reference import Reference, cache_budget_bytes
from autokernel.harness.sanitizer import find_sanitizer, sanitize
from autokernel.harness.stages import Examination

_USUAL_TARGET = "sm_90"
_GPU_WORDS = ("triton", "cuda", "CudaLaunch")


class Harness:
    """Judges candidates. The reference runs in this process, and each candidate in a worker of its own.

    With no GPU, `target`, such as "sm_90", is what Triton and CUDA kernels are compiled for.
    `time_limit_s` bounds each step of a candidate; the steps of a quick problem get less.
    """

    def __init__(self, target: str | None = None, *, time_limit_s: float = 180.0) -> None:
        if target is not None:
            targets.find(target)
        self._target, self._time_limit_s = target, time_limit_s
        self._references: dict[str, Reference] = {}  # the least recently used first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._references.clear()

    def evaluate(
        self,
        problem: Problem,
        source: str,
        *,
        path: Path | None = None,
        seed: int = 0,
        case: str | None = None,
        backward: bool = False,
        timed: bool = True,
    ) -> Evaluation:
        """`path` is the file that `source` came from, if it has siblings to import.

        `case` runs ahead of the others. With `backward`, gradients are compared too.
        """
        for_gpu = any(word in source for word in _GPU_WORDS)
        device = resolve(Placement(device=problem.device or ("auto" if for_gpu else "cpu"))).device
        known: dict[str, Any] = {"hardware": describe_hardware(torch.device(device)), "seed": seed}
        code = Source(source, path.resolve() if path else None)
        try:
            # First, so that it starts while the reference runs.
            with Candidate(code, interpret=device == "cpu", projects=[problem.folder]) as candidate:
                reference = self._reference(problem, device, seed, backward)
                verdict = _Verdict(problem, reference, code, self._target, self._time_limit_s)
                first = cases.find(case, reference.cases, reference.axes) if case else None
                evaluation = verdict.reach(candidate, first, timed)
        except (torch.OutOfMemoryError, SetupError) as error:
            if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                raise
            self._references.clear()
            evaluation = Evaluation(stage=None, ran=False, reason="not run: the reference ran out of memory")
        finally:
            if device != "cpu":
                torch.cuda.empty_cache()
        return evaluation.model_copy(update=known)

    def _reference(self, problem: Problem, device: str, seed: int, backward: bool) -> Reference:
        text = problem.path.read_bytes().hex() if problem.path.is_file() else ""
        key = digest(f"{problem.model_dump_json()} {device} {seed} {backward} {text}")
        reference = self._references.pop(key, None)
        room = cache_budget_bytes(torch.device(device)) - (reference.nbytes if reference else 0)
        while self._references and sum(each.nbytes for each in self._references.values()) > room:
            del self._references[next(iter(self._references))]
        self._references[key] = reference or Reference(problem, device, seed, backward)
        return self._references[key]


class _Verdict:
    """The way from one candidate's source to its evaluation."""

    def __init__(
        self, problem: Problem, reference: Reference, source: Source, target: str | None, time_limit_s: float
    ) -> None:
        self._reference, self._source, self._target, self._time_limit_s = (
            reference,
            source,
            target,
            time_limit_s,
        )
        self._on_cpu = reference.device.type == "cpu"
        self._job = Job(
            problem.path.resolve(),
            str(reference.device),
            reference.states,
            reference.call_plan,
            is_region=problem.inputs is not None,
            working_set_bytes=problem.working_set_bytes,
        )

    def reach(self, candidate: Candidate, first: cases.Case | None, timed: bool) -> Evaluation:
        exam = Examination(candidate, self._reference, self._job, self._time_limit_s)
        try:
            try:
                evaluation = self._examine(exam, first, timed)
            except NotRunError as error:
                evaluation = self._only_compile(exam, error)
        except FaultError as error:
            stage, case, reason = exam.stage, exam.case, f"{exam.doing}: {error}"
            reason += exam.smaller_failure(error)
            evaluation = Evaluation(stage=stage, reason=reason, case=case.id if case else None)
        warnings = [*exam.warnings, *warnings_about(self._reference)]
        if self._reference.tf32:
            operators = ", ".join(self._reference.tf32)
            warnings.append(f"The baseline may use TF32 in {operators}, so the candidate may be as coarse.")
        return evaluation.model_copy(update={"warnings": tuple(warnings)})

    def _examine(self, exam: Examination, first: cases.Case | None, timed: bool) -> Evaluation:
        if self._on_cpu and cuda.builds_its_own(self._source.text):
            raise NotRunError("it builds CUDA code by itself, which needs an NVIDIA GPU")
        exam.load()
        # A shrunk case stands alone. The others may need the calls that came before them.
        is_planned = first in (cases.EXAMPLE, *self._reference.cases)
        if first and not is_planned:
            exam.examine(first)
        evidence = exam.smoke()
        if first and is_planned and first.stage != "determinism":
            exam.examine(first)
        interpreted = self._on_cpu and evidence.backend == "triton"
        if interpreted and self._target:
            evidence = evidence.model_copy(update={"resources": self._compile(exam, self._target).resources})
        exam.other_stages()
        reason = f"passed {len(exam.passed)} cases in five stages"
        if exam.outside:
            reason += f" ({exam.outside} more lie outside what the reference accepts)"
        if self._reference.call_plan.parameters is not None:
            reason += ", gradients included"
        if interpreted:
            left = [f"{exam.too_slow} cases were too slow for it"] * bool(exam.too_slow)
            compiled = [f"compiled for {self._target}"] * bool(self._target)
            notes = [
                "untimed, because it ran in Triton's interpreter",
                *exam.coverage.notes,
                *left,
                *compiled,
            ]
            return Evaluation(stage=None, reason="; ".join([reason, *notes]), evidence=evidence)
        timing = exam.time() if timed else None
        # The tool takes many seconds, so it sees only a problem's fastest candidate so far.
        is_winner = timing and timing.won and timing.speedup > self._reference.best_speedup
        if timing and is_winner and not self._on_cpu and (tool := find_sanitizer()):
            exam.stage, exam.case, exam.doing = "edges", None, "compute-sanitizer, on the example inputs"
            trouble = sanitize(
                tool, self._source, self._job, self._reference.example.inputs, self._time_limit_s
            )
            exam.warnings += filter(None, [trouble])
            reason += "" if trouble else "; compute-sanitizer found no invalid access"
            self._reference.best_speedup = timing.speedup
        return Evaluation(stage=None, reason=reason, timing=timing, evidence=evidence)

    def _only_compile(self, exam: Examination, cause: NotRunError) -> Evaluation:
        target = self._target
        if isinstance(cause, NeedsGpuError):
            target = target or _USUAL_TARGET
            try:
                require("cuda", target)
            except SetupError as error:
                return Evaluation(stage=None, ran=False, reason=f"not run: {cause}. {error}")
        if target is None or cuda.builds_its_own(self._source.text):
            return Evaluation(stage=None, ran=False, reason=f"not run: {cause}")
        evidence = self._compile(exam, target)
        reason = f"compiled for {target}, and not run: {cause}"
        return Evaluation(stage=None, ran=False, reason=reason, evidence=evidence)

    def _compile(self, exam: Examination, target: str) -> Evidence:
        exam.stage, exam.case, exam.doing = "smoke", None, f"compiling for {target}"
        example = self._reference.example
        with Candidate(self._source, interpret=False, projects=[self._job.reference.parent]) as compiler:
            compiler.load(self._job, self._time_limit_s)
            compiled = compiler.ask("compile_for", target, example.inputs, seconds=self._time_limit_s)
        if not isinstance(compiled, Compiled) or compiled.evidence is None:
            raise FaultError("launched no kernel of its own")
        for name, answer in example.expectation.answers.items():
            if (found := compiled.forms.get(name, "missing")) != form_of(answer):
                raise FaultError(f"{name} is {found}, but the reference gives {form_of(answer)}")
        return compiled.evidence
