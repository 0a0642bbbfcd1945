"""The harness: five stages of checks, then timing."""

from pathlib import Path
from typing import Any, Self

import torch

from autokernel.backends import targets
from autokernel.capture.placement import resolve
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.profile import Placement
from autokernel.core.record import digest
from autokernel.harness import cases
from autokernel.harness.candidate import Candidate, Source
from autokernel.harness.gpu_lock import shared
from autokernel.harness.hardware import describe_hardware
from autokernel.harness.reference import Reference, cache_budget_bytes
from autokernel.harness.verdict import Verdict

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
            with (
                shared(torch.device(device)),
                # Before the reference, so that it starts while that runs.
                Candidate(code, interpret=device == "cpu", projects=[problem.folder]) as candidate,
            ):
                reference = self._reference(problem, device, seed, backward)
                verdict = Verdict(problem, reference, candidate, self._target, self._time_limit_s)
                first = cases.find(case, reference.cases, reference.axes) if case else None
                evaluation = verdict.reach(first, timed)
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
