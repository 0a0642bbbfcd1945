"""Decides whether a mutant changes behaviour, and applies KernelBench's rule. It shares no code with the
harness: it has inputs, a measure of error and a threshold of its own."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from autokernel.backends import triton
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.sandbox.worker import Worker, WorkerDiedError, WorkerError

Effect = Literal["changed", "rounding", "none"]
_KERNELBENCH_TRIALS = 5
# The scale and the offset of each probe's normal values.
_PROBES = (
    (1, 0),
    (1, 0),
    (0.1, 0),
    (1e-3, 0),
    (8, 0),
    (40, 0),
    (300, 0),
    (1, 6),
    (1, -6),
    (2, 40),
    (2, -40),
    (0, 0),
)
_TIMES_THE_ORIGINAL = 4
_LIMIT_S = 60.0


class Behaviour(NamedTuple):
    passes_kernelbench: bool
    outputs: list[torch.Tensor] | None  # None: it crashed or hung
    errors: list[float]  # against fp64, over the largest exact value


def observe(problem: Path, source: str) -> Behaviour | None:
    """None if it raises, which makes it no kernel at all."""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    with Worker(f"{__name__}:Prober", env=environment, contained=True) as worker:
        (file := worker.folder / "mutant.py").write_text(source, encoding="utf-8")
        passes = False
        try:
            passes = worker.call("kernelbench", problem, file, timeout_s=_LIMIT_S)
            return Behaviour(passes, *worker.call("probe", timeout_s=_LIMIT_S))
        except WorkerDiedError:
            return Behaviour(passes, None, [])
        except WorkerError:
            return None


def effect(mutant: Behaviour, original: Behaviour) -> Effect:
    assert original.outputs is not None
    if mutant.outputs is None:
        return "changed"
    dtype = original.outputs[0].dtype
    visible = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    pairs = zip(mutant.errors, original.errors, strict=True)
    if any(new > max(visible, _TIMES_THE_ORIGINAL * old) for new, old in pairs):
        return "changed"
    same = (
        torch.allclose(new, old, rtol=0, atol=0, equal_nan=True)
        for new, old in zip(mutant.outputs, original.outputs, strict=True)
    )
    return "none" if all(same) else "rounding"


class Prober:
    """Runs in a worker."""

    def kernelbench(self, problem: Path, candidate: Path) -> bool:
        """Five random trials at one shape, with the weights as they are initialised."""
        torch.set_grad_enabled(False)
        triton.do_without_gpu()
        self._file = ModelFile(problem)
        self._reference, self._candidate = self._file.build(), import_file(candidate).ModelNew()
        self._candidate.load_state_dict(self._reference.state_dict())
        for seed in range(_KERNELBENCH_TRIALS):
            inputs = self._file.inputs(seed)
            right, found = self._reference(*inputs), self._candidate(*inputs)
            tolerance = 1e-4 if right.dtype == torch.float32 else 1e-2
            if found.shape != right.shape or not torch.allclose(right, found, tolerance, tolerance):
                return False
        return True

    def probe(self) -> tuple[list[torch.Tensor], list[float]]:
        torch._C._set_deterministic_algorithms(True)  # which fills torch.empty with NaN
        torch.manual_seed(1)
        for weight in self._reference.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
        self._candidate.load_state_dict(self._reference.state_dict())
        exact_model = self._reference.double()
        outputs, errors = [], []
        for inputs in self._inputs():
            exact = exact_model(*(x.double() if x.is_floating_point() else x for x in inputs))
            outputs.append(self._candidate(*inputs))
            gaps = (outputs[-1].double() - exact).abs().nan_to_num(nan=math.inf, posinf=math.inf)
            errors.append(
                float(gaps.max() / exact.abs().max().clamp(min=torch.finfo(outputs[-1].dtype).tiny))
            )
        return outputs, errors

    def _inputs(self) -> Iterator[list[Any]]:
        for seed, (scale, offset) in enumerate(_PROBES, 100):
            yield [
                x.mul_(scale).add_(offset) if x.is_floating_point() else x for x in self._file.inputs(seed)
            ]
