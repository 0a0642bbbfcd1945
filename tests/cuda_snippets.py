"""How the playbooks' CUDA snippets are launched, and what each computes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from autokernel.runtime import Buffer, CudaLaunch
from autokernel.runtime.gpu_steps import CudaStep


class Use(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dtype: torch.dtype
    shapes: list[tuple[int, ...]]
    reference: Callable  # of fp32 inputs
    result: torch.dtype | None = None
    options: dict | None = None


def _scan(a, b):
    states = [torch.zeros(len(a))]
    for t in range(a.shape[1]):
        states.append(a[:, t] * states[-1] + b[:, t])
    return torch.stack(states[1:], 1)


def _causal(*heads):
    return F.scaled_dot_product_attention(*heads, is_causal=True)


F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PORTABLE = {
    "swiglu": Use((2,), (256,), BF16, [(3000,)] * 2, lambda g, u: F.silu(g) * u, options={"sizes": [3000]}),
    "layer_norm": Use((3,), (128,), F16, [(3, 2048)], lambda x: F.layer_norm(x, [2048])),
    "transpose": Use((3, 2), (32, 8), F32, [(64, 96)], torch.t),
    "linear_relu": Use(
        (4,),
        (128,),
        BF16,
        [(100, 256), (128, 256)],
        lambda x, w: (x @ w.t()).relu(),
        options={"shared_bytes": 55296},
    ),
    "sum_parts": Use((8,), (256,), F32, [(8, 4096)], lambda x: x.sum(1)),
    "sum_total": Use((1,), (32,), F32, [(8,)], torch.sum),
    "matrix_vector": Use((6,), (128,), BF16, [(24, 1024), (1024,)], torch.mv),
    "causal_attention": Use((4,), (128,), F16, [(2, 100, 64)] * 3, _causal, options={"shared_bytes": 46080}),
    "log_sum_exp": Use((3,), (512,), F16, [(3, 32000)], lambda x: x.logsumexp(1), F32),
    "linear_scan": Use((3,), (32,), F32, [(3, 96)] * 2, _scan),
}
HOPPER_ONLY = {
    "warpgroup_product": Use((1,), (128,), BF16, [(64, 64), (16, 64)], lambda a, b: a @ b.t(), F32),
    "bulk_double": Use((3,), (256,), F32, [(3, 1024)], lambda x: 2 * x),
}


def assert_snippet_is_right(name, source, device):
    use, draw = (PORTABLE | HOPPER_ONLY)[name], torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=draw).to(use.dtype) for shape in use.shapes]
    expected = use.reference(*(x.float() for x in inputs)).to(use.result or use.dtype)
    reads = [f"x{position}" for position in range(len(inputs))]
    launch = CudaLaunch(name, use.grid, use.block, reads, ["y"], **use.options or {})
    step = CudaStep(launch, [Buffer(x.shape, x.dtype) for x in (*inputs, expected)], source)
    (result,) = step(*(x.to(device) for x in inputs))
    tolerance = {F32: 1e-4, F16: 2e-3, BF16: 1.6e-2}[expected.dtype]
    torch.testing.assert_close(result.cpu(), expected, rtol=tolerance, atol=tolerance)
