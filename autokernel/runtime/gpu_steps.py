"""Runs Triton and CUDA steps: lays out the operands, allocates the results beside them, and launches."""

import contextlib
import functools
import importlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from . import cuda_driver, memory, sizes
from .chip import gpu_target
from .cuda_build import Binary, build_cuda
from .program import Buffer, CudaLaunch, Launch
from .triton_build import find_built, is_plain_kernel

Tensors = list[torch.Tensor]

_MOST_SIZES = 256
_SOME_SIZE = 2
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


class _Operands:
    """A step's buffers, at one choice of sizes."""

    def __init__(self, reads: Sequence[str], layouts: Sequence[Buffer]) -> None:
        self._reads = [(name, each, memory.form_of(each)) for name, each in zip(reads, layouts, strict=False)]
        self._writes = list(map(memory.form_of, layouts[len(reads) :]))

    def __call__(self, device: torch.device, values: Sequence[Any]) -> tuple[Tensors, Tensors]:
        reads = []
        for (name, layout, declared), tensor in zip(self._reads, values, strict=False):
            if (tensor.shape, tensor.stride(), tensor.dtype) != declared or tensor.device != device:
                tensor = memory.conform(name, tensor.to(device), layout)
            reads.append(_realigned(tensor, layout) if tensor.data_ptr() % POINTER_ALIGNMENT else tensor)
        writes = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self._writes
        ]
        return reads, writes


def _realigned(tensor: torch.Tensor, layout: Buffer) -> torch.Tensor:
    return memory.block(tensor).clone().as_strided(layout.shape, memory.strides_of(layout))


def size_names(step: Launch | CudaLaunch, layouts: Sequence[Buffer]) -> list[str]:
    in_layouts = (size for layout in layouts for size in sizes.sizes_of(layout))
    return sizes.names_in([*step.grid, *step.sizes, *in_layouts])


def _at_sizes(
    step: Launch | CudaLaunch, layouts: Sequence[Buffer], known: dict[str, int]
) -> tuple[tuple[int, ...], tuple[int, ...], list[Buffer]]:
    """The grid, the sizes and the layouts."""
    grid, arguments = (tuple(sizes.evaluate(each, known) for each in row) for row in (step.grid, step.sizes))
    return grid, arguments, [sizes.at(layout, known) for layout in layouts]


class TritonStep:
    """Called with a step's reads, and the values of `size_names`. Any values after those tell the device."""

    def __init__(self, step: Launch, layouts: Sequence[Buffer]) -> None:
        self.step, self.dtypes, self._layouts = step, [layout.dtype for layout in layouts], layouts
        self.size_names = size_names(step, layouts)
        self._at = functools.lru_cache(_MOST_SIZES)(self._resolve)
        self._built_ahead: dict[torch.device, tuple[cuda_driver.Launcher, list[int]] | None] = {}

    def __call__(self, *values: Any) -> Tensors:
        step, device = self.step, device_of(values)
        operands, grid, arguments = self._at(*values[len(step.reads) :][: len(self.size_names)])
        reads, writes = operands(device, values)
        if built := self._built_for(device):
            launcher, no_scratch = built
            pointers = [tensor.data_ptr() for tensor in (*reads, *writes)]
            launcher(current_stream(device), grid, [*pointers, *arguments, *no_scratch])
        else:
            # Triton launches on the current device, wherever the tensors are. -1 changes nothing.
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                step.kernel[grid](*reads, *writes, *arguments, **step.options)
        return writes

    def compile(self, device: torch.device) -> None:
        """For the current device. Triton takes a dtype for an aligned pointer."""
        step = self.step
        if is_plain_kernel(step) and not self._built_for(device):
            _, grid, arguments = self._at(*[_SOME_SIZE] * len(self.size_names))
            step.kernel.warmup(*self.dtypes, *arguments, grid=grid, **step.options)

    def _resolve(self, *values: int) -> tuple[_Operands, tuple[int, ...], tuple[int, ...]]:
        known = dict(zip(self.size_names, values, strict=True))
        grid, arguments, layouts = _at_sizes(self.step, self._layouts, known)
        return _Operands(self.step.reads, layouts), grid, arguments

    def _built_for(self, device: torch.device) -> tuple[cuda_driver.Launcher, list[int]] | None:
        if device.type == "cuda" and device not in self._built_ahead:
            self._built_ahead[device] = None
            if built := find_built(self.step, self.dtypes, gpu_target(device)):
                launcher = cuda_driver.Launcher(
                    built.cubin, built.name, device.index, [built.threads], built.shared_bytes, built.overlaps
                )
                unused = built.parameters - len(self.dtypes) - len(self.step.sizes)
                self._built_ahead[device] = launcher, [0] * unused
        return self._built_ahead.get(device)


class CudaStep:
    """Called with a step's reads. Any values after those tell the device."""

    def __init__(self, step: CudaLaunch, layouts: Sequence[Buffer], source: str) -> None:
        for part, counts, least in (("grid", step.grid, 0), ("block", step.block, 1)):
            if not 1 <= len(counts) <= 3 or not all(least <= count < 2**31 for count in counts):
                raise ValueError(
                    f"the {part} of {step.name} is {counts}: "
                    f"give one to three sizes from {least} to 2**31 - 1"
                )
        if not 0 <= step.shared_bytes < 2**31:
            raise ValueError(f"{step.name} asks for {step.shared_bytes} bytes of shared memory")
        self.step, self.source, self._pointers = step, source, len(layouts)
        self._operands = _Operands(step.reads, layouts)
        self.is_empty = not math.prod(step.grid)
        self._launchers: dict[torch.device, cuda_driver.Launcher] = {}

    def __call__(self, *values: Any) -> Tensors:
        device = device_of(values)
        reads, writes = self._operands(device, values)
        self.launch(device, reads, writes)
        return writes

    def binary(self, architecture: str) -> Binary:
        binary = build_cuda(self.source, architecture)
        binary.check_signature(self.step.name, self._pointers + len(self.step.sizes))
        return binary

    def launch(self, device: torch.device, reads: Tensors, writes: Tensors) -> None:
        step = self.step
        if self.is_empty:
            return
        if device not in self._launchers:
            cubin = self.binary(architecture_of(device)).cubin
            self._launchers[device] = cuda_driver.Launcher(
                cubin, step.name, device.index or 0, step.block, step.shared_bytes
            )
        pointers = [tensor.data_ptr() for tensor in (*reads, *writes)]
        self._launchers[device](current_stream(device), step.grid, [*pointers, *step.sizes])


class VaryingCudaStep:
    """Called as a TritonStep is. It keeps a CudaStep for each choice of sizes, and they share one binary."""

    def __init__(self, step: CudaLaunch, layouts: Sequence[Buffer], source: str) -> None:
        self.step, self.source, self._layouts = step, source, layouts
        self.size_names = size_names(step, layouts)
        self._at = functools.lru_cache(_MOST_SIZES)(self._resolve)

    def __call__(self, *values: Any) -> Tensors:
        return self._at(*values[len(self.step.reads) :][: len(self.size_names)])(*values)

    def _resolve(self, *values: int) -> CudaStep:
        known = dict(zip(self.size_names, values, strict=True))
        grid, arguments, layouts = _at_sizes(self.step, self._layouts, known)
        return CudaStep(replace(self.step, grid=grid, sizes=arguments), layouts, self.source)


GpuStep = TritonStep | CudaStep | VaryingCudaStep


def build_together(steps: Sequence[GpuStep], device: torch.device) -> None:
    """On all cores, for the current device. A step that fails here says why at its launch."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for source in {each.source for each in steps if not isinstance(each, TritonStep)}:
            pool.submit(build_cuda, source, architecture_of(device))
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
