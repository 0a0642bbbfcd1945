"""Watches a candidate's CUDA launches, or only compiles them. For workers only: it patches the runtime."""

import ast
import contextlib
import math
import re
import subprocess
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch

from autokernel.backends import own_builds, targets
from autokernel.core.errors import SetupError
from autokernel.core.measurement import KernelResources
from autokernel.runtime import gpu_steps
from autokernel.runtime.build import BuildError
from autokernel.runtime.cuda_build import Binary, find_nvcc
from autokernel.runtime.gpu_steps import CudaStep

_BLOCK_DEPTH = 64  # the most threads on a block's third axis


def require(target: str | None = None) -> None:
    """Raises SetupError unless nvcc is here, and knows `target`."""
    try:
        nvcc = find_nvcc()
    except BuildError as error:
        raise SetupError(f"The cuda back end cannot build: {error}") from error
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    if target is not None and target not in known:
        raise SetupError(
            f"{nvcc} does not compile for {target}, only for: {', '.join(known) or 'nothing'}. "
            "Set CUDA_HOME to a toolkit that does."
        )


def builds_its_own(source: str) -> bool:
    """Whether a candidate holds CUDA that is not a program's, as with `load_inline`. That needs a GPU."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return False
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return not re.search(r"\bCudaLaunch\(", source) and any(
        isinstance(text, str) and re.search(r"\b__global__\s|\.cu$", re.sub(r"//.*", "", text))
        for text in texts
    )


def compile_own(run: Callable[[], object], target: str) -> list[KernelResources]:
    """Compiles what `run` would build, and runs no kernel. Their `threads` are unknown, and given as 0.

    Raises BuildError if the source is at fault, and SetupError if this machine cannot tell.
    """
    binaries = own_builds.compile_builds(run, target)
    return [_compiled(name, binary) for binary in binaries for name in binary.kernels]


@contextlib.contextmanager
def watch(launched: Callable[[], None]) -> Iterator[list[KernelResources]]:
    """Calls `launched` after each launch that the driver accepts. The list is filled when the block ends."""
    real_launch = CudaStep.launch
    devices: dict[CudaStep, torch.device] = {}
    found: list[KernelResources] = []

    def launch(step: CudaStep, device: torch.device, *operands: list[torch.Tensor]) -> None:
        real_launch(step, device, *operands)
        if not step.is_empty:
            devices[step] = device
            launched()

    with patch.object(CudaStep, "launch", launch):
        yield found
    for step, device in devices.items():
        resources = _resources(step, step.binary(gpu_steps.architecture_of(device)))
        if resources not in found:
            found.append(resources)


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[list[KernelResources]]:
    """Each launch compiles its kernel for `target` and runs nothing: its results are zeros.

    The list gains each distinct kernel. A launch that the chip would refuse raises BuildError.
    """
    found: list[KernelResources] = []

    def launch(step: CudaStep, _: torch.device, _reads: object, writes: list[torch.Tensor]) -> None:
        binary = step.binary(target)
        resources = _resources(step, binary)
        if fault := targets.fault(resources, step.step.grid) or _block_fault(step, binary):
            raise BuildError(fault)
        if not step.is_empty and resources not in found:
            found.append(resources)
        for tensor in writes:  # a library step may use them as indices
            tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]

    with patch.object(CudaStep, "launch", launch):
        yield found


def _entry(binary: Binary, name: str) -> str:
    """One kernel's PTX."""
    return next(
        part for part in binary.ptx.split(".entry ")[1:] if re.match(rf"{re.escape(name)}\s*\(", part)
    )


def _block_fault(step: CudaStep, binary: Binary) -> str | None:
    name, block = step.step.name, step.step.block
    bound = re.search(r"\.maxntid\s+(\d+)", _entry(binary, name))
    if bound and math.prod(block) > int(bound[1]):
        return f"{name} is launched with {math.prod(block)} threads, over its __launch_bounds__({bound[1]})"
    if len(block) == 3 and block[2] > _BLOCK_DEPTH:
        return f"{name} has {block[2]} threads on its block's third axis, which allows {_BLOCK_DEPTH}"
    return None


def _resources(step: CudaStep, binary: Binary) -> KernelResources:
    return _compiled(step.step.name, binary, math.prod(step.step.block), step.step.shared_bytes)


def _compiled(name: str, binary: Binary, threads: int = 0, dynamic_shared_bytes: int = 0) -> KernelResources:
    report = binary.report.split(f"Compiling entry function '{name}'")[1].split("Compiling entry")[0]
    ptx = _entry(binary, name)

    def stated(what: str) -> int:
        match = re.search(rf"(\d+) {what}", report)
        return int(match[1]) if match else 0

    # An array that is indexed at run time is as slow as a spill. But that of sin and cos is for huge angles.
    stack = stated("bytes stack frame")
    return KernelResources(
        name=name,
        target=binary.architecture,
        threads=threads,
        registers=stated("registers"),
        spill_bytes=min(stack, stated("bytes spill stores")) if "__cudart_i2opi" in ptx else stack,
        shared_bytes=stated("bytes smem") + dynamic_shared_bytes,
        **targets.ptx_features(ptx),
    )
