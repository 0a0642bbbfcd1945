"""Runs Triton and CUDA steps: lays out the operands, allocates the results beside them, and launches."""

import contextlib
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from . import cuda_driver, memory
from .chip import gpu_target
from .cuda_build import Binary, build_cuda
from .program import Buffer, CudaLaunch, Launch
from .triton_build import find_built, is_plain_kernel

POINTER_ALIGNMENT = 16  # promised to every kernel, for 128-bit loads


def device_of(values: Sequence[object]) -> torch.device:
    """The first GPU among the tensors: PyTorch lets a scalar on the CPU stand beside them."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    if not tensors and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class GpuStep(ABC):
    """Called with a step's reads. Any values after those only tell the device."""

    def __init__(self, reads: Sequence[str], layouts: Sequence[Buffer]) -> None:
        self._reads = [(name, each, memory.form_of(each)) for name, each in zip(reads, layouts, strict=False)]
        self._writes = list(map(memory.form_of, layouts[len(reads) :]))

    def __call__(self, *values: torch.Tensor) -> list[torch.Tensor]:
        device = device_of(values)
        reads = []
        for (name, layout, declared), tensor in zip(self._reads, values, strict=False):
            if (tensor.shape, tensor.stride(), tensor.dtype) != declared or tensor.device != device:
                tensor = memory.conform(name, tensor.to(device), layout)
            reads.append(_realigned(tensor, layout) if tensor.data_ptr() % POINTER_ALIGNMENT else tensor)
        writes = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self._writes
        ]
        self.launch(device, reads, writes)
        return writes

    @abstractmethod
    def launch(self, device: torch.device, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None: ...


def _realigned(tensor: torch.Tensor, layout: Buffer) -> torch.Tensor:
    return memory.block(tensor).clone().as_strided(layout.shape, memory.strides_of(layout))


class TritonStep(GpuStep):
    def __init__(self, step: Launch, layouts: Sequence[Buffer]) -> None:
        super().__init__(step.reads, layouts)
        self.step, self.dtypes = step, [layout.dtype for layout in layouts]
        self._built_ahead: dict[torch.device, tuple[cuda_driver.Launcher, int] | None] = {}

    def compile(self, device: torch.device) -> None:
        """For the current device. Triton takes a dtype for an aligned pointer."""
        if is_plain_kernel(self.step) and not self._launcher(device):
            self.step.kernel.warmup(*self.dtypes, grid=tuple(self.step.grid), **self.step.options)

    def launch(self, device: torch.device, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
        step = self.step
        if found := self._launcher(device):
            launcher, scratch_pointers = found
            pointers = [tensor.data_ptr() for tensor in (*reads, *writes)]
            return launcher(current_stream(device), [*pointers, *[0] * scratch_pointers])
        # Triton launches on the current device, wherever the tensors are. A negative index changes nothing.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            step.kernel[tuple(step.grid)](*reads, *writes, **step.options)

    def _launcher(self, device: torch.device) -> tuple[cuda_driver.Launcher, int] | None:
        if device.type == "cuda" and device not in self._built_ahead:
            built, launcher = find_built(self.step, self.dtypes, gpu_target(device)), None
            if built and math.prod(self.step.grid):
                shape = self.step.grid, [built.threads], built.shared_bytes, built.overlaps
                launcher = (
                    cuda_driver.Launcher(built.cubin, built.name, device.index, *shape),
                    built.parameters - len(self.dtypes),
                )
            self._built_ahead[device] = launcher
        return self._built_ahead.get(device)


class CudaStep(GpuStep):
    def __init__(self, step: CudaLaunch, layouts: Sequence[Buffer], source: str) -> None:
        super().__init__(step.reads, layouts)
        for part, sizes, least in (("grid", step.grid, 0), ("block", step.block, 1)):
            if not 1 <= len(sizes) <= 3 or not all(least <= size < 2**31 for size in sizes):
                raise ValueError(
                    f"the {part} of {step.name} is {sizes}: give one to three sizes from {least} to 2**31 - 1"
                )
        if not 0 <= step.shared_bytes < 2**31:
            raise ValueError(f"{step.name} asks for {step.shared_bytes} bytes of shared memory")
        self.step, self.source, self._operands = step, source, len(layouts)
        self.is_empty = not math.prod(step.grid)
        self._launchers: dict[torch.device, cuda_driver.Launcher] = {}

    def binary(self, architecture: str) -> Binary:
        binary = build_cuda(self.source, architecture)
        binary.check_signature(self.step.name, self._operands + len(self.step.sizes))
        return binary

    def launch(self, device: torch.device, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
        step = self.step
        if self.is_empty:
            return
        if device not in self._launchers:
            cubin = self.binary(architecture_of(device)).cubin
            self._launchers[device] = cuda_driver.Launcher(
                cubin, step.name, device.index or 0, step.grid, step.block, step.shared_bytes
            )
        pointers = [tensor.data_ptr() for tensor in (*reads, *writes)]
        self._launchers[device](current_stream(device), [*pointers, *step.sizes])


def build_together(steps: Sequence[GpuStep], device: torch.device) -> None:
    """On all cores, for the current device. A step that fails here says why at its launch."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for step in {each.source: each for each in steps if isinstance(each, CudaStep)}.values():
            pool.submit(step.binary, architecture_of(device))
        if in_triton := [step for step in steps if isinstance(step, TritonStep)]:
            with importlib.import_module("triton").AsyncCompileMode(pool, ignore_errors=True):
                for each in in_triton:
                    with contextlib.suppress(Exception):
                        each.compile(device)


def architecture_of(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"a CUDA step runs on an NVIDIA GPU, but its tensors are on {device}")
    return gpu_target(device)


def current_stream(device: torch.device) -> int:
    """As Triton and Inductor ask for it: torch.cuda.current_stream takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)
