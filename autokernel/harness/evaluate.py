"""The harness: five stages of checks, then timing."""

import tempfile
from pathlib import Path
from typing import Self

import torch

from autokernel.backends import require
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.record import digest
from autokernel.harness.reference import Reference
from autokernel.harness.stages import Examination, RejectionError
from autokernel.sandbox.worker import Worker, WorkerError, environment_without_secrets

_RUNNER = "autokernel.harness.runner:Runner"
_REFERENCES_BUDGET_BYTES = 512 << 20
_SET_UP_S = 180.0


class Harness:
    """Judges candidates. The reference runs in this process, and candidate code in a worker.

    `target`, such as "sm_90", also compiles Triton kernels for that GPU. `time_limit_s` bounds each step
    of a candidate; the steps of a quick problem get less.
    """

    def __init__(self, target: str | None = None, *, time_limit_s: float = 180.0) -> None:
        if target is not None:
            require("triton", target)
        self._target, self._time_limit_s = target, time_limit_s
        self._references: dict[str, Reference] = {}  # the least recently used first
        self._worker: Worker | None = None
        self._worker_has: Reference | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_worker()

    def evaluate(self, problem: Problem, source: str, *, path: Path | None = None) -> Evaluation:
        """`path` is the file that `source` came from, if it has siblings to import."""
        worker = self._warm_worker()  # first, so that it starts while the reference runs
        reference = self._reference(problem)
        reusable = False
        try:
            if self._worker_has is not reference:
                _send_problem(worker, problem, reference)
                self._worker_has = reference
            # Triton reads a kernel's source from its file.
            with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
                file = path.resolve() if path else Path(folder, "candidate.py")
                if path is None:
                    file.write_text(source, encoding="utf-8", errors="replace")
                on_gpu = torch.cuda.is_available() and ("triton" in source or "cuda" in source)
                evaluation = self._examine(worker, problem, reference, file, on_gpu)
            reusable = path is None  # the siblings of one file must not stand in for those of the next
            return evaluation
        except RejectionError as rejection:
            return Evaluation(stage=rejection.stage, reason=str(rejection))
        finally:
            if not reusable:
                self._drop_worker()

    def _examine(
        self, worker: Worker, problem: Problem, reference: Reference, file: Path, on_gpu: bool
    ) -> Evaluation:
        examination = Examination(worker, reference, self._time_limit_s)
        examination.load(file, on_gpu)
        evidence = examination.smoke()
        if self._target and evidence.backend == "triton":
            self._compile(self._target, problem, reference, file)
        examination.other_stages()
        reason = f"passed {examination.cases_run} cases in five stages"
        if skipped := 1 + len(reference.cases) - examination.cases_run:
            reason += f" ({skipped} more lie outside what the reference accepts)"
        timing = None
        if evidence.backend == "triton" and not on_gpu:
            reason += "; untimed, because it ran in Triton's interpreter"
        else:
            timing = examination.time(problem)
        examination.unload()
        return Evaluation(stage=None, reason=reason, timing=timing, evidence=evidence)

    def _compile(self, target: str, problem: Problem, reference: Reference, file: Path) -> None:
        # A process either interprets Triton or compiles it.
        with _start_worker(interpret=False) as compiler:
            _send_problem(compiler, problem, reference)
            examination = Examination(compiler, reference, self._time_limit_s)
            examination.load(file, False)
            examination.compile_for(target)

    def _reference(self, problem: Problem) -> Reference:
        text = problem.path.read_bytes().hex() if problem.path.is_file() else ""
        key = digest(problem.model_dump_json() + text)
        reference = self._references.pop(key, None)
        held = reference.nbytes if reference else 0
        while (
            self._references
            and held + sum(r.nbytes for r in self._references.values()) > _REFERENCES_BUDGET_BYTES
        ):
            del self._references[next(iter(self._references))]
        self._references[key] = reference or Reference(problem)
        return self._references[key]

    def _warm_worker(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._drop_worker()
            self._worker = _start_worker(interpret=not torch.cuda.is_available())
        return self._worker

    def _drop_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = self._worker_has = None


def _start_worker(*, interpret: bool) -> Worker:
    return Worker(_RUNNER, env={**environment_without_secrets(), "TRITON_INTERPRET": str(int(interpret))})


def _send_problem(worker: Worker, problem: Problem, reference: Reference) -> None:
    try:
        worker.call("set_problem", problem.path, reference.states, timeout_s=_SET_UP_S)
    except WorkerError as error:
        raise SetupError(f"A worker process could not load {problem.path}: {error}") from error
