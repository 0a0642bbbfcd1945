"""The generator's CUDA: run in the emulator on the harness's cases, and compiled by nvcc."""

import contextlib
import random
import re

import pytest
import torch
from cuda_emulator import emulated, needs_nvcc
from generator_cases import CASES, write_problem
from test_generator import load_candidate

from autokernel.backends import cuda, targets
from autokernel.bench.families import DTYPES, FAMILIES, write_family
from autokernel.codegen.generator import Generator
from autokernel.core.errors import UnsupportedError
from autokernel.core.problem import Problem
from autokernel.harness.cases import EXAMPLE
from autokernel.harness.compare import leaves, same_bits
from autokernel.harness.reference import Reference
from autokernel.runtime import CudaLaunch, cuda_build
from autokernel.runtime.cuda_driver import CudaError
from autokernel.runtime.gpu_steps import CudaStep

pytestmark = needs_nvcc
_ON_TENSOR_CORES = [name for name in FAMILIES if re.search("matmul|mlp|patch|attention", name)]
_ON_TENSOR_CORES.remove("decode_matmul")


def assert_passes(path, source, every_case=False):
    """Each launch alternates the order of its threads, so two calls that agree have no race that shows."""
    reference = Reference(Problem(folder=path.parent, file=path.name))
    candidate = load_candidate(path.parent, source)
    with emulated(), torch.no_grad():
        for case in [EXAMPLE, *reference.cases * every_case]:
            if trial := reference.trial(case):
                candidate.load_state_dict(reference.states[case.new_weights])
                outputs = leaves(candidate(*trial.inputs))
                assert (fault := trial.expectation.mismatch(outputs)) is None, f"{case.title}: {fault}"
                if case is EXAMPLE:
                    assert all(map(same_bits, outputs.values(), leaves(candidate(*trial.inputs)).values()))


@contextlib.contextmanager
def tf32_allowed():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def drawn_source(path, seed, target="sm_90"):
    generator, draw = Generator(path, "cuda", target), random.Random(seed)
    return generator.source({knob.name: draw.choice(knob.values) for knob in generator.knobs})


def dtype_for(name, turn):
    return DTYPES[(list(FAMILIES).index(name) + turn) % len(DTYPES)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_right_in_every_case_of_the_harness(name, tmp_path):
    path = write_family(tmp_path, name, dtype_for(name, 0), **{"S": 70} if name == "causal_attention" else {})
    assert_passes(path, Generator(path, "cuda").source({}), every_case=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_right_at_odd_sizes_with_other_knobs(name, tmp_path):
    draw = random.Random(name)
    sizes = {
        axis: tiny + draw.choice((1, 3)) for axis, (tiny, _) in FAMILIES[name].sizes.items() if axis in "MNKS"
    }
    path = write_family(tmp_path, name, dtype_for(name, 1), **sizes)
    assert_passes(path, drawn_source(path, name, "sm_86"))


@pytest.mark.parametrize(
    "name",
    ["pooled", "totals", "odd_joins", "masks", "pools", "indexing", "libm", "heads", "attention", "conv"],
)
def test_the_other_lowerings_are_right(name, tmp_path):
    path = write_problem(tmp_path, *CASES[name])
    assert_passes(path, drawn_source(path, name))


@pytest.mark.parametrize(
    ("name", "sizes", "choices", "mark"),
    [
        ("softmax", {"M": 2, "N": 20002}, {}, "team.softmax<"),
        ("total", {"M": 3, "N": 50001}, {}, "map1"),
        ("gated_mlp", {"K": 520}, {"matmul0.splits": "4", "matmul0.stages": "4"}, "splits = 3"),
        ("matmul", {}, {"matmul0.method": "library"}, "torch.addmm"),
        ("decode_attention", {"S": 700}, {}, "splits = 4"),
    ],
)
def test_long_sums_and_library_calls_are_right(name, sizes, choices, mark, tmp_path):
    path = write_family(tmp_path, name, "float16", **sizes)
    source = Generator(path, "cuda").source(choices)
    assert mark in source
    assert_passes(path, source, every_case=name == "softmax")


def test_a_long_softmax_treats_infinities_as_pytorch_does(tmp_path):
    path = write_family(tmp_path, "softmax", M=4, N=20000)
    x = torch.randn(4, 20000)
    x[0, :19990], x[1], x[2, 7], x[3, 7] = -torch.inf, -torch.inf, torch.inf, torch.nan
    with emulated():
        result = load_candidate(tmp_path, Generator(path, "cuda").source({}))(x)
    torch.testing.assert_close(result, (x * 0.5).softmax(-1), equal_nan=True)


@pytest.mark.parametrize("name", ["batched_matmul", "masked_attention"])
def test_tf32_is_used_only_where_the_settings_allow_it(name, tmp_path):
    path = write_family(tmp_path, name)
    assert "tf32" not in Generator(path, "cuda").source({})
    with tf32_allowed():
        source = Generator(path, "cuda").source({})
        assert "Element = tf32" in source
        assert_passes(path, source)


@pytest.mark.parametrize("splits", ["1", "4"])
def test_keys_that_a_mask_hides_are_not_read(splits, tmp_path):
    inputs = "randn(1, 2, 40, 16), randn(1, 2, 600, 16), randn(1, 2, 600, 16), randn(40, 600) > 0"
    path = write_problem(tmp_path, "return F.scaled_dot_product_attention(x, y, z, m)", inputs)
    source = Generator(path, "cuda").source(
        {"attention0.hidden_keys": "skipped", "attention0.splits": splits}
    )
    q, k, v, mask = eval(inputs, {"randn": torch.randn})
    mask &= torch.arange(600) < 100 + torch.arange(40)[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    v[:, :, 256:] = torch.nan
    with emulated():
        torch.testing.assert_close(load_candidate(tmp_path, source)(q, k, v, mask), expected)


def test_spelled_attention_gives_nan_for_a_row_with_no_key(tmp_path):
    body = "return (x @ y.mT * 0.25).masked_fill(m, -torch.inf).softmax(-1) @ z"
    inputs = "randn(2, 20, 16), randn(2, 40, 16), randn(2, 40, 16), randn(20, 40) > 0"
    source = Generator(write_problem(tmp_path, body, inputs), "cuda").source({})
    assert "ak::attention<" in source
    x, y, z, m = eval(inputs, {"randn": torch.randn})
    m[3] = True
    with emulated():
        result = load_candidate(tmp_path, source)(x, y, z, m)
    torch.testing.assert_close(result, eval(body.removeprefix("return")), equal_nan=True)


def test_offsets_pass_two_to_the_31(tmp_path):
    far_rows = (
        "torch.empty_strided((3, 32), (2**30 + 64, 1), dtype=torch.half).normal_()"  # few pages are touched
    )
    path = write_problem(tmp_path, "return x.softmax(-1), x @ x.t()", far_rows)
    x = eval(far_rows)
    with emulated():
        results = load_candidate(tmp_path, Generator(path, "cuda").source({"matmul0.method": "dot"}))(x)
    dense = x.float().contiguous()
    torch.testing.assert_close(results, (dense.softmax(-1).half(), (dense @ dense.t()).half()))


def test_an_index_out_of_range_ends_the_launch(tmp_path):
    candidate = load_candidate(tmp_path, Generator(write_family(tmp_path, "embedding"), "cuda").source({}))
    with emulated(), pytest.raises(CudaError, match="trap"):
        candidate(torch.full((10,), 50))


def test_a_chip_without_the_instructions_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="sm_80 or later"):
        Generator(write_family(tmp_path, "matmul"), "cuda", "sm_75")


@pytest.mark.parametrize(
    ("target", "names"),
    [("sm_90", list(FAMILIES)), ("sm_80", ["layer_norm", "matmul"]), ("sm_100", ["causal_attention"])],
)
def test_the_families_compile_within_the_chips_limits(target, names, tmp_path):
    """All in one run of nvcc, whose start takes longer than a kernel."""
    sources, launches = [], []
    for name in names:
        source = Generator(write_family(tmp_path, name, "bfloat16"), "cuda", target).source({})
        source = re.sub(r"\b((map|matmul|attention)\d)", rf"{name}_\1", source)
        program = load_candidate(tmp_path, source).program
        sources.append(program.cuda_source)
        launches += [(name, step, program.buffers) for step in program.steps if isinstance(step, CudaLaunch)]
    source = "\n".join(sources)
    with cuda.compile_only(target) as found:
        for _, step, buffers in launches:
            CudaStep(step, [buffers[name] for name in (*step.reads, *step.writes)], source).launch(
                None, [], []
            )
    assert "warning" not in cuda_build.build_cuda(source, target).report
    assert len(found) == len(launches)
    for name in names:
        kernels = [kernel for kernel, (family, *_) in zip(found, launches, strict=True) if family == name]
        assert not any(kernel.spill_bytes or targets.fault(kernel) for kernel in kernels), name
        assert kernels[0].load_bits >= 64, name
        assert kernels[0].tensor_cores == kernels[0].async_copies == (name in _ON_TENSOR_CORES), name
