import os
from pathlib import Path

import pytest
import torch

from autokernel import backends
from autokernel.backends import targets
from autokernel.core.errors import SetupError
from autokernel.core.measurement import KernelResources
from autokernel.sandbox.worker import Worker, WorkerError

pytest.importorskip("triton")
FILES = Path(__file__).parent / "measure_files"


def hosted(interpret):
    path = os.pathsep.join(filter(None, [str(FILES), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "TRITON_INTERPRET": interpret, "PYTHONPATH": path}
    with Worker("triton_kernels:Kernels", env=env) as worker:
        yield lambda *args: worker.call(*args, timeout_s=180)


@pytest.fixture(scope="module")
def interpret():
    yield from hosted("1")


@pytest.fixture(scope="module")
def compiler():
    yield from hosted("0")


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def test_the_interpreter_rounds_bf16_as_torch_does(interpret):
    x, y = random(2, 256, dtype=torch.bfloat16)
    x[2:6] = torch.tensor([float("inf"), 3e38, 1e-39, -0.0])
    expected = [
        x * y + x,
        torch.where((x > y) & (x > 0), -x, torch.maximum(x, y) * 0.5),
        (x.float() * 0.1).bfloat16(),
        (x.float() / 3).bfloat16(),
        (torch.arange(256) * 3).bfloat16() + 2,
        (x[0] + x[1]).expand(256),
    ]
    actual = interpret("arithmetic", x, y, 0.1)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=0, equal_nan=True)


def test_the_interpreter_has_libdevice_for_the_types_that_a_gpu_has_it_for(interpret):
    x = random(64) * 3
    torch.testing.assert_close(interpret("special", x), x.tanh() + x.erfc() + x.abs() ** 1.5 + x.round())
    with pytest.raises(WorkerError, match="takes fp32 or fp64"):
        interpret("special", x.half())


def test_the_interpreter_multiplies_at_the_precision_of_a_gpu(interpret):
    def error_and_note(dtype, precision):
        a, b = random(16, 64, dtype=dtype), random(64, 16, dtype=dtype).flip(0)
        c, note = interpret("product", a, b, precision)
        return (c - a.double() @ b.double()).abs().max(), note

    error, note = error_and_note(torch.float32, None)
    assert 1e-3 < error < 1e-1 and "TF32" in note
    for dtype, precision in (torch.float32, "ieee"), (torch.float32, "tf32x3"), (torch.bfloat16, None):
        error, note = error_and_note(dtype, precision)
        assert error < 1e-4 and note is None


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_compiling_reports_what_a_kernel_uses(compiler, target):
    (product,) = compiler("compile_product", target, 64, 32, 2)
    assert (product.name, product.target) == ("product", target)
    assert product.threads == 4 * targets.find(target).warp_size
    assert product.tensor_cores and product.barriers and product.load_bits == 128
    assert product.registers > 16 and product.shared_bytes >= 4096 and product.spill_bytes == 0
    assert product.async_copies == (target == "sm_90")
    (copy,) = compiler("compile_copy", target, (1,))
    assert copy.load_bits == 128
    assert not (copy.tensor_cores or copy.async_copies or copy.shuffles or copy.shared_bytes)


def test_compiling_refuses_what_the_chip_cannot_launch(compiler):
    with pytest.raises(WorkerError, match="shared memory on sm_86"):
        compiler("compile_product", "sm_86", 64, 64, 9)
    with pytest.raises(WorkerError, match="axis 1 of the grid"):
        compiler("compile_copy", "sm_90", (1, 70000))


def test_limits_and_occupancy():
    kernel = KernelResources(
        name="k", target="sm_90", threads=256, registers=100, spill_bytes=0, shared_bytes=100 << 10
    )
    assert targets.fault(kernel) is None
    assert targets.resident_blocks(kernel) == {"warps": 8, "blocks": 32, "registers": 2, "shared memory": 2}
    assert "shared memory" in targets.fault(kernel.model_copy(update={"target": "sm_89"}))
    assert "registers in a block" in targets.fault(kernel.model_copy(update={"threads": 1024}))


def test_bad_targets_are_named():
    backends.require("triton", "gfx942")
    with pytest.raises(SetupError, match="Name one of sm_75"):
        backends.require("triton", "h100")
    with pytest.raises(SetupError, match="--backend triton"):
        backends.require("cuda", "gfx942")
