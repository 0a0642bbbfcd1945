"""Sizes that are known only when a kernel runs: their arithmetic, and kernels that take them."""

import functools
import itertools
import random
from unittest.mock import Mock

import pytest
import torch
from cuda_emulator import emulated, needs_nvcc
from generator_cases import write_problem
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_generator import load_candidate
from test_index import build, evaluate, meaning

from autokernel.capture.model_file import ModelFile
from autokernel.codegen import index
from autokernel.codegen.expr import var
from autokernel.codegen.generator import Generator
from autokernel.codegen.size import named
from autokernel.core.errors import UnsupportedError
from autokernel.harness.copies import joined
from autokernel.harness.memory import moved
from autokernel.runtime import Buffer, Kernel, Program, native, sizes
from autokernel.runtime.chip import gpu_target
from autokernel.runtime.cuda_build import build_cuda
from autokernel.runtime.executable import Executable

M, N = named("m", 4), named("n", 6)
VARIABLES = var(M), var(N), var(3)
SIZES = st.sampled_from([2, 3, 6, M, N, 3 * N, M * N, N + 1, 2 * N + 2, (N + 1) // 2])
FORMULAS = st.recursive(
    st.sampled_from(VARIABLES),
    lambda inner: st.one_of(
        st.tuples(st.just("sum"), inner, SIZES, inner, st.sampled_from([1, -1, 3]), SIZES | st.just(-2)),
        st.tuples(st.sampled_from(["//", "%"]), inner, SIZES),
        st.tuples(st.just("digits"), inner, SIZES, SIZES),
    ),
    max_leaves=4,
)


@functools.cache
def at(formula, m, n):
    """With a number for each size."""
    if isinstance(formula, tuple):
        return tuple(at(part, m, n) for part in formula)
    return sizes.evaluate(eval(repr(formula)), {"m": m, "n": n}) if isinstance(formula, int) else formula


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(FORMULAS, SIZES)
def test_what_is_simplified_holds_at_other_sizes_than_the_examples(formula, limit):
    try:
        expr = build(formula)
        condition = index.below(expr, limit)
    except UnsupportedError:
        assume(False)
    for m, n in ((1, 1), (5, 2), (2, 9)):
        settle = functools.partial(at, m=m, n=n)
        for values in itertools.product(range(m), range(n), range(3)):
            point = dict(zip(VARIABLES, values, strict=True))
            expected = meaning(settle(formula), point)
            assert evaluate(expr, point, settle) == expected
            assert evaluate(condition, point, settle) == (expected < settle(limit))


def test_a_reshape_of_varying_axes_and_its_inverse_cancel():
    rows = var(M * N)
    assert index.dot(index.unflatten(rows, [M, N]), [N, 1]) is rows


BOTH = {0: {0: "batch", 1: "length"}}
HEADS = {0: {0: "b", 2: "q"}, 1: {0: "b", 2: "k"}, 2: {0: "b", 2: "k"}, 3: {0: "b", 3: "k"}}
ATTEND = "return F.scaled_dot_product_attention(x, y, z, m.where(m > -1, -torch.inf), enable_gqa=True)"
CACHE = "randn(3, 2, 9, 20), randn(3, 2, 9, 20), randn(3, 1, 1, 9)"
PROBLEMS = {
    "mlp": (
        BOTH,
        "return self.n(x + F.gelu(self.a(x))).mean(1)",
        "randn(3, 7, 40)",
        "self.a, self.n = nn.Linear(40, 40), nn.LayerNorm(40)",
    ),
    "positions": (
        BOTH,
        "return x + self.p.weight[: x.shape[1]].exp() / x.shape[1]",
        "randn(3, 7, 5)",
        "self.p = nn.Embedding(300, 5)",
    ),
    "columns": (BOTH, "return x.mT * 2 + x.amax(1, keepdim=True).mT, x.argmax(1)", "randn(2, 3, 20)"),
    "sizes_as_values": (BOTH, "return torch.cat([x, x], 1).std(1), x.cos() ** x.shape[1]", "randn(3, 7)"),
    "scores": (BOTH, "return (x @ x.mT).softmax(-1) @ x", "randn(3, 7, 18)"),
    "prefill": (HEADS, ATTEND, f"randn(3, 4, 5, 20), {CACHE}"),
    "decode": ({**HEADS, 0: {0: "b"}}, ATTEND, f"randn(3, 4, 1, 20), {CACHE}"),
    "append": (
        {0: {1: "past"}, 1: {1: "new"}},
        "return torch.cat([x, y], 1)[:, 1:] * 2",
        "randn(2, 7, 20), randn(2, 3, 20)",
    ),
    "audio": (
        {0: {0: "b", 2: "t"}},
        "return self.c(x).relu()",
        "randn(2, 4, 21)",
        "self.c = nn.Conv1d(4, 20, 3, 2, 1)",
    ),
    "images": (
        {0: {0: "b"}},
        "return F.max_pool2d(self.c(x), 2)",
        "randn(2, 32, 12, 12)",
        "self.c = nn.Conv2d(32, 32, 3, 1, 1)",
    ),
}


def varying_problem(folder, dims, *problem):
    path = write_problem(folder, *problem)
    path.write_text(f"{path.read_text()}\nDYNAMIC_DIMS = {dims}\n")
    return path


def assert_serves_every_size(file, candidate, name, *sizes):
    dims, draw, model = file.dynamic_dims, random.Random(name), file.build()
    names = sorted({each for axes in dims.values() for each in axes.values()})
    for choices in sizes:
        known = {each: draw.choice(choices) for each in names}
        inputs = [
            torch.randn(
                [known.get(dims[position].get(axis), size) for axis, size in enumerate(example.shape)]
            )
            for position, example in enumerate(file.inputs())
        ]
        with torch.no_grad():
            torch.testing.assert_close(
                candidate(model.state_dict(), inputs), model(*inputs), rtol=1e-4, atol=1e-4
            )


def loaded(folder, source, device="cpu"):
    candidate = load_candidate(folder, source).to(device)

    def run(state, inputs):
        candidate.load_state_dict(state)
        return moved(candidate(*moved(inputs, device)), "cpu")

    return run


@pytest.mark.parametrize("name", PROBLEMS)
def test_one_kernel_serves_every_size(name, tmp_path):
    file = ModelFile(varying_problem(tmp_path, *PROBLEMS[name]))
    candidate = loaded(tmp_path, Generator(file.path, "cpp").source({}))
    assert_serves_every_size(file, candidate, name, [1], [1, 2, 3], [15, 16, 17], [2, 67, 130], [2, 67, 130])


QKV = "q, k, v = (f(x).unflatten(-1, (2, 16)).transpose(1, 2) for f in self.f); "
GPU_PROBLEMS = {
    **PROBLEMS,
    "halved": ({0: {0: "b"}}, "return self.a(x[::2]).relu()", "randn(9, 40)", "self.a = nn.Linear(40, 40)"),
    "causal": (
        BOTH,
        QKV + "return F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "randn(2, 9, 24)",
        "self.f = nn.ModuleList(nn.Linear(24, 32) for _ in range(3))",
    ),
}
OTHER_CHOICES = {
    "halved": {"matmul0.method": "library"},
    "mlp": {"matmul0.method": "library"},
    "scores": {"attention0.splits": "2"},
    "decode": {"attention0.splits": "2", "attention0.block_keys": "16"},
    "prefill": {"attention0.hidden_keys": "skipped", "attention0.block_keys": "16"},
}


@pytest.mark.parametrize("name", GPU_PROBLEMS)
def test_one_triton_kernel_serves_every_size(name, tmp_path, interpreter):
    file = ModelFile(varying_problem(tmp_path, *GPU_PROBLEMS[name]))
    source = Generator(file.path, "triton").source(OTHER_CHOICES.get(name, {}))
    longer = [4] if name == "images" else [3, 70]
    assert_serves_every_size(
        file, functools.partial(interpreter, "run", file.path, source), name, [1], [2, 3], longer
    )


@needs_nvcc
@pytest.mark.parametrize("name", GPU_PROBLEMS)
def test_one_cuda_kernel_serves_every_size(name, tmp_path):
    file = ModelFile(varying_problem(tmp_path, *GPU_PROBLEMS[name]))
    source = Generator(file.path, "cuda").source(OTHER_CHOICES.get(name, {}) if name != "mlp" else {})
    longer = [4] if name == "images" else [3, 70]
    with emulated():
        assert_serves_every_size(file, loaded(tmp_path, source), name, [1], [2, 3], [16, 17], longer, longer)


@needs_nvcc
def test_cuda_for_varying_sizes_compiles(tmp_path):
    path = varying_problem(tmp_path, *GPU_PROBLEMS["causal"])
    program = load_candidate(tmp_path, Generator(path, "cuda").source({})).program
    binary = build_cuda(program.cuda_source, "sm_90")
    for step in program.steps:
        assert step.sizes
        binary.check_signature(step.name, len(step.reads) + len(step.writes) + len(step.sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=needs_nvcc)])
@pytest.mark.parametrize("name", GPU_PROBLEMS)
def test_one_kernel_serves_every_size_on_a_gpu(name, backend, tmp_path):
    file = ModelFile(varying_problem(tmp_path, *GPU_PROBLEMS[name]))
    source = Generator(file.path, backend, gpu_target(torch.device("cuda"))).source({})
    assert_serves_every_size(file, loaded(tmp_path, source, "cuda"), name, [1], [15, 16, 17], [2, 67, 130])


def test_a_triton_kernel_for_varying_sizes_compiles_once_and_ahead(tmp_path, compiler):
    path = varying_problem(tmp_path, *GPU_PROBLEMS["causal"])
    built = compiler("build_ahead", path, Generator(path, "triton").source({}), "sm_90")
    assert len(built) > 2 and all(is_same for _, is_same in built)


def test_code_that_branches_on_a_size_is_refused(tmp_path):
    path = varying_problem(tmp_path, BOTH, "return x * 2 if x.shape[1] < 50 else x", "randn(3, 7)")
    with pytest.raises(UnsupportedError, match="another path at other sizes"):
        Generator(path, "cpp")


def test_inputs_that_disagree_on_a_size_never_reach_the_kernel():
    program = Program(
        inputs=["x", "y"],
        outputs=["z"],
        buffers={"x": Buffer(["n"]), "y": Buffer(["n + 1"]), "z": Buffer([1])},
        steps=[Kernel("last", ["x", "y"], ["z"], sizes=["n", 1])],
        source='#include "ak/step.h"\n'
        "AK_STEP(last) { *step.buffer<float>(2) = step.buffer<float>(1)[step.sizes[0]] + step.sizes[1]; }",
    )
    run = Executable(program)
    assert [run([torch.zeros(n), torch.arange(n + 1.0)], [])[0].item() for n in (3, 500)] == [4, 501]
    with pytest.raises(ValueError, match=r"declares torch.float32 \(4,\)"):
        run([torch.zeros(3), torch.zeros(2)], [])


def test_copies_of_a_varying_kernel_are_timed_as_one_native_call(tmp_path, monkeypatch):
    path = varying_problem(tmp_path, BOTH, "return x.exp()", "randn(3, 7)")
    run = joined(type(load_candidate(tmp_path, Generator(path, "cpp").source({}))), {}, 5, 1, 1)
    monkeypatch.setattr(native, "launch", launch := Mock(wraps=native.launch))
    x = torch.randn(2, 40)
    torch.testing.assert_close(run(x), x.exp())
    assert launch.call_count == 1
