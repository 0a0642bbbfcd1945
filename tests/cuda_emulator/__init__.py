"""Runs CUDA steps on the CPU, through the runtime's own launch path and a stand-in for NVIDIA's driver."""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from autokernel.runtime import build, cuda_build, cuda_driver, gpu_steps, memory

HERE = Path(__file__).parent
STREAM = 0x7F00_1234_5678  # wider than a C int
_KERNEL = re.compile(r"__global__ void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\(")
_FLAGS = ("-std=c++20", "-Og", "-fPIC", "-shared", "-w", "-fno-strict-aliasing", "-ffp-contract=off")
_folder = tempfile.TemporaryDirectory(prefix="cuda-emulator-")


def _has_nvcc():
    try:
        return bool(cuda_build.find_nvcc())
    except build.BuildError:
        return False


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="needs the CUDA toolkit")


@functools.cache
def _compile(source, *flags):
    library = Path(tempfile.mkdtemp(dir=_folder.name), "library.so")
    command = [build.find_compiler(), *_FLAGS, f"-I{HERE}", "-o", library, "-xc++", "-", "-xnone", *flags]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:4000]
    return str(library)


@functools.cache
def driver():
    # nvcc may be a link or a script, so ask it where its headers are.
    command = [cuda_build.find_nvcc(), "-dryrun", "-cubin", "none.cu"]
    headers = re.search(
        r'INCLUDES="(-I[^"]+)"', subprocess.run(command, capture_output=True, text=True).stderr
    )
    return ctypes.CDLL(_compile('#include "driver.cpp"', "-O2", headers[1]), ctypes.RTLD_LOCAL)


def _build(source, _architecture):
    entries = "".join(
        f'extern "C" {{ unsigned bound_{name} = {bound or 1024};'
        f"void run_{name}(void** a) {{ call({name}, a); }} }}\n"
        for bound, name in _KERNEL.findall(source)
    )
    text = f'#include "ak/cuda/ptx.cuh"\n{source}\n{entries}'
    library = _compile(text, f"-I{build.INCLUDE}", driver()._name)
    return SimpleNamespace(cubin=library.encode(), check_signature=lambda *_: None)


@contextlib.contextmanager
def emulated():
    """Inside, CUDA steps take CPU tensors. Results start as NaNs, and loads and stores check bounds."""
    real_launch = gpu_steps.CudaStep.launch

    def launch(step, device, reads, writes):
        driver().forget_operands()
        for position, tensor in enumerate([*reads, *writes]):
            size = memory.span(tensor.shape, tensor.stride()) * tensor.element_size()
            driver().add_operand(
                ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(size), position >= len(reads)
            )
        for tensor in writes:
            tensor.untyped_storage().fill_(0xFF)
        real_launch(step, device, reads, writes)

    def forget_the_driver():
        for cached in (cuda_driver._driver, cuda_driver._context, cuda_driver._module):
            cached.cache_clear()

    with (
        patch.object(cuda_driver, "LIBRARY", driver()._name),
        patch.object(gpu_steps.CudaStep, "launch", launch),
        patch.multiple(
            gpu_steps, build_cuda=_build, architecture_of=lambda _: "sm_90", current_stream=lambda _: STREAM
        ),
    ):
        forget_the_driver()
        try:
            yield
        finally:
            forget_the_driver()
