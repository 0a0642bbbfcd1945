"""Building CUDA, launching it through the driver's interface, and compiling it where no GPU is."""

import ctypes
import functools
import os
import subprocess

import pytest
import torch
from cuda_emulator import STREAM, driver, emulated, needs_nvcc

from autokernel.backends import cuda
from autokernel.core.errors import SetupError
from autokernel.runtime import Buffer, CudaLaunch, Program, cuda_build, cuda_driver, gpu_steps
from autokernel.runtime.build import BuildError
from autokernel.runtime.cuda_driver import CudaError
from autokernel.runtime.executable import Executable

pytestmark = needs_nvcc

SOURCE = """
#include "ak/cuda/pack.cuh"
using namespace ak;

// y = x, reversed within each block, plus shift / 2^32
extern "C" __global__ void __launch_bounds__(64) turn(const float* x, float* y, long long shift) {
  float* const staged = shared_memory<float>();
  const int first = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x;
  store(staged + threadIdx.x, load<1>(x + first + threadIdx.x));
  __syncthreads();
  store(y + first + threadIdx.x, each<1>([&](int) { return staged[63 - threadIdx.x] + (shift >> 32); }));
}
"""
X = torch.arange(256.0).view(4, 64)


def turn(x=X, source=SOURCE, name="turn", **changes):
    settings = {"grid": (2, 2), "block": (64,), "sizes": [-3 << 32], "shared_bytes": 256} | changes
    step = CudaLaunch(name, reads=["x"], writes=["y"], **settings)
    buffers = {"x": Buffer((4, 64)), "y": Buffer((4, 64))}
    return Executable(Program(["x"], ["y"], [step], buffers=buffers, cuda_source=source))([x], [])[0]


@pytest.mark.parametrize("shared_bytes", [256, 200_000])
def test_the_driver_gets_the_arguments_the_stream_and_the_context(shared_bytes):
    with emulated():
        assert torch.equal(turn(shared_bytes=shared_bytes), X.flip(1) - 3)
    assert ctypes.c_void_p.in_dll(driver(), "last_stream").value == STREAM
    assert driver().contexts_pushed() == 0


@pytest.mark.parametrize("overlaps", [True, False])
def test_the_driver_is_told_whether_a_launch_may_overlap(overlaps, monkeypatch):
    monkeypatch.setattr(cuda_driver, "Launcher", functools.partial(cuda_driver.Launcher, overlaps=overlaps))
    with emulated():
        turn()
    assert ctypes.c_int.in_dll(driver(), "last_overlapped").value == overlaps


def test_an_input_is_aligned_and_laid_out_as_declared():
    wide = "each<1>([&](int) { return load<4>(x + first + threadIdx.x / 4 * 4)[threadIdx.x % 4]; })"
    source = SOURCE.replace("load<1>(x + first + threadIdx.x)", wide)
    with emulated():
        for x in (torch.arange(257.0)[1:].view(4, 64), X.t().contiguous().t()):
            assert torch.equal(turn(x, source), x.flip(1) - 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "other"}, r"\(500\) in cuModuleGetFunction"),
        ({"shared_bytes": 300_000}, r"\(1\) in cuFuncSetAttribute for turn.*300000 bytes"),
        ({"block": (128,)}, r"\(1\) in cuLaunchKernelEx for turn.*block \(128,\)"),
        ({"grid": (5,)}, "illegal address"),
        ({"shared_bytes": 128}, "illegal address"),
    ],
)
def test_what_the_driver_refuses_is_raised(changes, message):
    with emulated(), pytest.raises(CudaError, match=message):
        turn(**changes)
    assert driver().contexts_pushed() == 0


def test_a_watcher_counts_launches_and_gets_the_compilers_report():
    launches = []
    with emulated(), cuda.watch(lambda: launches.append(1)) as found:
        turn(), turn(), turn(grid=(0,))
        gpu_steps.build_cuda = cuda_build.build_cuda  # for the report, until the emulator's patch ends
    assert len(launches) == 2
    assert [(kernel.name, kernel.target, kernel.load_bits) for kernel in found] == [("turn", "sm_90", 32)]


def test_the_emulator_shows_a_missing_barrier():
    with emulated():
        assert turn(source=SOURCE.replace("__syncthreads();", "")).isnan().any()


def test_a_step_on_cpu_tensors_says_what_it_needs():
    with pytest.raises(ValueError, match="runs on an NVIDIA GPU"):
        turn()


def test_compiling_reports_resources_and_is_cached_by_content(monkeypatch):
    with cuda.compile_only("sm_90") as found:
        assert not turn().any()
    (kernel,) = found
    assert (kernel.name, kernel.threads, kernel.shared_bytes, kernel.barriers) == ("turn", 64, 256, True)
    assert kernel.registers > 0
    first = cuda_build.build_cuda(SOURCE, "sm_90")
    cuda_build.build_cuda.cache_clear()
    monkeypatch.setattr(cuda_build, "run_nvcc", None)
    assert cuda_build.build_cuda(SOURCE, "sm_90") == first
    assert first.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "other"}, "Its kernels are: turn"),
        ({"sizes": []}, "passes 2"),
        ({"block": (128,)}, "__launch_bounds__"),
        ({"shared_bytes": 300_000}, "300000 bytes of shared memory"),
        ({"grid": (1, 70_000)}, "axis 1 of the grid"),
        ({"source": "__global__ void turn() { nothing; }"}, r'kernel.cu\(1\): error.*"nothing"'),
    ],
)
def test_a_launch_that_the_chip_would_refuse_is_refused_without_one(changes, message):
    with cuda.compile_only("sm_90"), pytest.raises(BuildError, match=message):
        turn(**changes)


OWN = "__global__ void scale(float* x) { x[threadIdx.x] *= FACTOR; }"


def with_load_inline(source, _folder):
    from torch.utils.cpp_extension import load_inline

    flags = ["-O3", "-DFACTOR=2", "-arch=sm_70"]
    load_inline("own", "", source, extra_cuda_cflags=flags, no_implicit_headers=True).scale()


def with_nvcc(source, folder, shell=False):
    (folder / "k.cu").write_text(source)
    if shell:
        os.system(f"nvcc -D FACTOR=2 -shared -Xcompiler -fPIC '{folder}/k.cu' -o '{folder}/k.so'")
    else:
        subprocess.run(["nvcc", "-arch=native", "-DFACTOR=2", "-shared", "k.cu", "-o", "k.so"], cwd=folder)


@pytest.mark.parametrize("build", [with_load_inline, with_nvcc, functools.partial(with_nvcc, shell=True)])
def test_a_candidates_own_build_is_compiled_and_never_run(build, tmp_path):
    went_on = []
    (kernel,) = cuda.compile_own(lambda: (build(OWN, tmp_path), went_on.append(True)), "sm_90")
    assert ("scale" in kernel.name, kernel.target, went_on) == (True, "sm_90", [])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (OWN.replace("threadIdx", "thread"), BuildError, '"thread" is undefined'),
        (f"#include <a_library_of_another_machine.h>\n{OWN}", SetupError, "may still be right"),
    ],
)
def test_only_a_fault_in_its_own_source_counts_against_it(source, error, message, tmp_path):
    with pytest.raises(error, match=message):
        cuda.compile_own(lambda: with_nvcc(source, tmp_path), "sm_90")


def test_a_candidate_that_reaches_no_build_gets_no_verdict():
    with pytest.raises(SetupError, match=r"reached no build.*ZeroDivisionError"):
        cuda.compile_own(lambda: 1 / 0, "sm_90")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"load_inline('a', '', cuda_sources={OWN!r})", True),
        ("load('a', [f'{folder}/kernel.cu'])", True),
        (f"S = {OWN!r}\nsteps = [CudaLaunch('scale')]", False),
        ('"""A port of __global__ void scale in k.cu"""\nload_inline("a", CPP, cuda_sources=None)', False),
        ("CPP = 'void scale();  // was __global__ once'", False),
        (f"S = {OWN!r} +", False),
    ],
)
def test_own_cuda_is_told_from_a_mention(source, expected):
    assert cuda.builds_its_own(source) == expected
