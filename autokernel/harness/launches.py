"""Counts a call's kernel launches in every language. For workers only."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch

from autokernel.backends import cpp, cuda, machine_code, triton
from autokernel.backends.vectoriser import vectoriser_report
from autokernel.core.evaluation import Backend, Evidence
from autokernel.core.measurement import KernelResources
from autokernel.runtime import ProgramModule
from autokernel.runtime.gpu_steps import CudaStep


class NeedsGpuError(BaseException):
    """Not an Exception, so that a candidate's fallback does not catch it."""


@dataclass
class Launches:
    device: torch.device
    libraries: list[Path] = field(default_factory=list)  # one for each call of compiled host code
    gpu_kernels: list[Backend] = field(default_factory=list)
    resources: list[KernelResources] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.libraries) + len(self.gpu_kernels)

    def evidence(self, model: torch.nn.Module, source: str = "") -> Evidence | None:
        if not self:
            return None
        on_host = self.device.type == "cpu" and not self.gpu_kernels
        programs = (each.executable for each in model.modules() if isinstance(each, ProgramModule))
        return Evidence(
            backend="cpp" if on_host else "triton" if set(self.gpu_kernels) == {"triton"} else "cuda",
            launches=len(self),
            prepared_bytes=sum(program.prepared_bytes for program in programs),
            resources=tuple(self.resources),
            vectoriser=vectoriser_report(set(self.libraries), source),
            **(machine_code.inspect(set(self.libraries))._asdict() if on_host else {}),
        )


@contextlib.contextmanager
def watch(watcher: cpp.Watcher, device: torch.device) -> Iterator[Launches]:
    seen = Launches(device)
    reports = []
    with contextlib.ExitStack() as stack:
        if "triton" in sys.modules:
            reports.append(stack.enter_context(triton.watch(lambda: seen.gpu_kernels.append("triton"))))
        if device.type == "cuda":
            reports.append(stack.enter_context(cuda.watch(lambda: seen.gpu_kernels.append("cuda"))))
        else:
            stack.enter_context(patch.object(CudaStep, "launch", _refuse))
        stack.enter_context(watcher.watch(seen.libraries.append))
        yield seen
    seen.resources = [each for report in reports for each in report]


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[Launches]:
    seen = Launches(torch.device("cuda"))
    reports = []
    with contextlib.ExitStack() as stack:
        if "triton" in sys.modules:
            reports.append(stack.enter_context(triton.compile_only(target)))
            stack.enter_context(triton.watch(lambda: seen.gpu_kernels.append("triton")))
        reports.append(stack.enter_context(cuda.compile_only(target)))
        compile_step = CudaStep.launch

        def launch(*args: object) -> None:
            compile_step(*args)  # type: ignore[arg-type]
            seen.gpu_kernels.append("cuda")

        stack.enter_context(patch.object(CudaStep, "launch", launch))
        yield seen
    seen.resources = [each for report in reports for each in report]


def _refuse(*_: object) -> None:
    raise NeedsGpuError
