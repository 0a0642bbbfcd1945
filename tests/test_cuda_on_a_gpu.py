"""What the emulator cannot show: the chip's own instructions, streams and graphs."""

import pytest
import torch
from cuda_emulator import needs_nvcc
from test_cuda_generator import tf32_allowed
from test_generator import load_candidate

from autokernel.bench.families import DTYPES, FAMILIES, write_family
from autokernel.codegen.generator import Generator
from autokernel.core.problem import Problem
from autokernel.harness.evaluate import Harness
from autokernel.runtime.gpu_steps import architecture_of

pytestmark = [pytest.mark.gpu, needs_nvcc]


def generated(path):
    return Generator(path, "cuda", architecture_of(torch.device("cuda"))).source({})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *zip(FAMILIES, DTYPES * len(FAMILIES), strict=False),
        ("matmul", "bfloat16"),
        ("causal_attention", "bfloat16"),
    ],
)
def test_each_family_passes_the_harness(name, dtype, tmp_path):
    path = write_family(tmp_path, name, dtype)
    with Harness() as harness:
        problem = Problem(folder=tmp_path, file=path.name, device="cuda")
        evaluation = harness.evaluate(problem, generated(path), timed=False)
    assert evaluation.accepted and evaluation.ran, evaluation.reason
    assert evaluation.evidence.backend == "cuda"
    assert evaluation.evidence.resources


def test_tf32_products_are_right(tmp_path):
    with tf32_allowed():
        candidate = load_candidate(tmp_path, generated(write_family(tmp_path, "batched_matmul")))
    x, y = (torch.randint(-9, 9, shape).float() for shape in ((3, 20, 24), (3, 24, 40)))  # exact in TF32
    assert torch.equal(candidate(x.cuda(), y.cuda()).cpu(), (x @ y).relu())


def test_a_launch_follows_the_current_stream_into_a_graph(tmp_path):
    candidate = load_candidate(tmp_path, generated(write_family(tmp_path, "softmax")))
    x, graph = torch.zeros(10, 200, device="cuda"), torch.cuda.CUDAGraph()
    candidate(x)
    with torch.cuda.graph(graph):
        result = candidate(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, (x * 0.5).softmax(-1))
