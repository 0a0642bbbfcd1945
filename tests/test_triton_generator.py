"""The generator's Triton: judged by the harness, run in the interpreter, and compiled for GPUs."""

import random
import re

import pytest
import torch
from generator_cases import CASES, write_problem

from autokernel.bench.families import DTYPES, FAMILIES, write_family
from autokernel.capture.model_file import ModelFile
from autokernel.codegen.generator import Generator
from autokernel.core.errors import UnsupportedError
from autokernel.core.problem import Problem
from autokernel.core.profile import Placement
from autokernel.harness.cases import EXAMPLE
from autokernel.harness.compare import leaves
from autokernel.harness.evaluate import Harness
from autokernel.harness.memory import moved
from autokernel.harness.reference import Reference
from autokernel.harness.tf32 import tf32_matmuls
from autokernel.runtime import triton_build
from autokernel.runtime.chip import gpu_target
from autokernel.sandbox.worker import WorkerError

pytest.importorskip("triton")
ATTENTION = "return F.scaled_dot_product_attention(x, y, z, m)"


def assert_right(interpreter, path, source, every_case=False):
    reference = Reference(Problem(folder=path.parent, file=path.name))
    for case in [EXAMPLE, *reference.cases * every_case]:
        if trial := reference.trial(case):
            outputs = interpreter("run", path, source, reference.states[case.new_weights], trial.inputs)
            assert (fault := trial.expectation.mismatch(leaves(outputs))) is None, f"{case.title}: {fault}"


def assert_accepted(path, source):
    with Harness() as harness:
        evaluation = harness.evaluate(Problem(folder=path.parent, file=path.name), source, timed=False)
    assert evaluation.accepted, evaluation.reason
    assert evaluation.evidence.backend == "triton"


def drawn_source(path, seed, target=None):
    generator, draw = Generator(path, "triton", target), random.Random(seed)
    return generator.source({knob.name: draw.choice(knob.values) for knob in generator.knobs})


def dtype_for(name, turn):
    return DTYPES[(list(FAMILIES).index(name) + turn) % len(DTYPES)]


def odd_sizes(name):
    tiny = {axis: pair[0] for axis, pair in FAMILIES[name].sizes.items() if axis in "MNKS"}
    return {axis: size + random.Random(name + axis).choice((1, 3)) for axis, size in tiny.items()}


def kernels_of(source):
    return re.findall(r"(?:Launch|Library)\(([a-z]+)", source[source.index(" steps=[") :])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_passes_the_five_stages(name, tmp_path):
    sizes = {"causal_attention": {"S": 70}, "masked_attention": {"B": 1}}.get(name, {})
    path = write_family(tmp_path, name, dtype_for(name, 0), **sizes)
    assert_accepted(path, Generator(path, "triton").source({}))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_right_at_odd_sizes_with_other_knobs(name, tmp_path, interpreter):
    path = write_family(tmp_path, name, dtype_for(name, 1), **odd_sizes(name))
    assert_right(interpreter, path, drawn_source(path, name))


@pytest.mark.parametrize("name", CASES)
def test_every_lowering_is_right(name, tmp_path, interpreter):
    path = write_problem(tmp_path, *CASES[name])
    assert_right(interpreter, path, drawn_source(path, name))


@pytest.mark.parametrize(
    ("name", "sizes", "choices", "mark"),
    [
        ("layer_norm", {"M": 2, "N": 1100}, {"map.long_rows": "looped"}, "for column_step"),
        ("total", {"M": 3, "N": 50001}, {}, "map1"),
        ("gated_mlp", {"K": 200}, {"matmul0.splits": "4"}, "_parts"),
        ("batched_matmul", {"B": 45}, {"matmul0.tile": "16x32", "matmul0.persistent": "yes"}, "flatten"),
        ("matmul", {"M": 280}, {"matmul0.tile": "16x32", "matmul0.swizzle": "4"}, "tile % 3"),
        ("decode_matmul", {}, {"matmul0.method": "dot"}, "tl.dot"),
        ("decode_attention", {"S": 700}, {}, "_parts"),
        ("causal_attention", {}, {"attention0.block_rows": "32"}, r"range\(diagonal\)"),
    ],
)
def test_each_schedule_is_right(name, sizes, choices, mark, tmp_path, interpreter):
    path = write_family(tmp_path, name, "float16", **sizes)
    source = Generator(path, "triton", "sm_87").source(choices)
    assert re.search(mark, source)
    assert_right(interpreter, path, source)


def test_a_library_call_with_an_epilogue_is_accepted(tmp_path):
    path = write_family(tmp_path, "matmul", "bfloat16")
    source = Generator(path, "triton").source({"matmul0.method": "library"})
    assert kernels_of(source) == ["matmul", "map"] and "torch.addmm" in source
    assert_accepted(path, source)


def test_a_candidate_is_never_the_library_alone(tmp_path):
    generator = Generator(write_problem(tmp_path, "return x @ y @ z", "randn(20, 20), " * 3), "triton")
    source = generator.source({"matmul0.method": "library", "matmul1.method": "library"})
    assert "tl.dot" in source and "torch.mm" in source


def test_a_long_softmax_treats_infinities_as_pytorch_does(tmp_path, interpreter):
    path = write_family(tmp_path, "softmax", M=4, N=20000)
    x = torch.randn(4, 20000)
    x[0, :19990], x[1], x[2, 7], x[3, 7] = -torch.inf, -torch.inf, torch.inf, torch.nan
    result = interpreter("run", path, Generator(path, "triton").source({}), {}, [x])
    torch.testing.assert_close(result, (x * 0.5).softmax(-1), equal_nan=True)


@pytest.mark.parametrize("splits", ["1", "2"])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo().min])
def test_keys_that_a_mask_hides_are_not_read(hidden, splits, tmp_path, interpreter):
    inputs = "randn(3, 2, 4, 16), randn(3, 2, 200, 16), randn(3, 2, 200, 16), torch.zeros(3, 1, 4, 200)"
    path = write_problem(tmp_path, ATTENTION, inputs)
    queries, keys, values, mask = ModelFile(path).inputs()
    mask[0, ..., 65:], mask[1, :, 2], mask[2, ..., :150] = hidden, hidden, hidden
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
    values[0, :, 128:] = torch.nan
    source = Generator(path, "triton").source(
        {"attention0.hidden_keys": "skipped", "attention0.splits": splits}
    )
    torch.testing.assert_close(interpreter("run", path, source, {}, [queries, keys, values, mask]), expected)


@pytest.mark.parametrize("choices", [{}, {"attention0.hidden_keys": "skipped", "attention0.splits": "2"}])
@pytest.mark.parametrize(
    "scores",
    ["(x @ y.mT / 4).masked_fill(m < 0, -torch.inf)", "x @ y.mT * 0.25 + m.where(m >= 0, -torch.inf)"],
)
def test_spelled_attention_is_one_pass(scores, choices, tmp_path, interpreter):
    inputs = "randn(2, 5, 16), randn(2, 130, 16), randn(2, 130, 24), randn(5, 130)"
    path = write_problem(tmp_path, f"return ({scores}).softmax(-1) @ z", inputs)
    source = Generator(path, "triton").source(choices)
    assert "matmul" not in kernels_of(source) and ("visible" in source) == bool(choices)
    inputs = ModelFile(path).inputs()
    inputs[3][2] = -1  # a softmax of nothing is NaN, where PyTorch's attention gives zero
    expected = ModelFile(path).build()(*inputs)
    torch.testing.assert_close(interpreter("run", path, source, {}, inputs), expected, equal_nan=True)


@pytest.mark.parametrize(
    "result", ["a.softmax(-2) @ z", "(p := a.softmax(-1)) @ z, p", "a.softmax(-1).mT @ z"]
)
def test_what_only_resembles_attention_is_left_alone(result, tmp_path, interpreter):
    path = write_problem(tmp_path, f"a = x @ y.mT; return {result}", "randn(16, 16), " * 3)
    source = Generator(path, "triton").source({})
    assert "attention" not in kernels_of(source)
    assert_right(interpreter, path, source)


@pytest.mark.parametrize(("bias", "method"), [(True, "dot"), (True, "library"), (False, "dot")])
def test_queries_keys_and_values_come_from_one_product(bias, method, tmp_path, interpreter):
    body = (
        "q, k, v = (f(x).unflatten(-1, (-1, 16)).transpose(1, 2) for f in self.f); "
        "return F.scaled_dot_product_attention(q, k.softmax(-1), v, enable_gqa=True)"
    )
    layers = f"self.f = nn.ModuleList(nn.Linear(24, n, {bias}) for n in (64, 32, 32))"
    path = write_problem(tmp_path, body, "randn(2, 9, 24)", layers)
    source = Generator(path, "triton").source({"matmul0.method": method})
    assert kernels_of(source) == ["matmul", "map", "attention"]
    assert_right(interpreter, path, source)


@pytest.mark.parametrize("rows", [1, 9])
def test_projections_before_a_cache_take_one_product_and_one_more_launch(
    rows, tmp_path, interpreter, compiler
):
    body = "q, k, v = (f(x) for f in self.f); return q.flip(-1) * y, k.softmax(-1), v"
    layers = "self.f = nn.ModuleList(nn.Linear(24, n) for n in (1000, 32, 32))"
    path = write_problem(tmp_path, body, f"randn({rows}, 24), randn(1000)", layers)
    generator = Generator(path, "triton")
    source = generator.source({})
    assert (
        len(kernels_of(source)) == 2 and len(kernels_of(generator.source({"map.independent": "apart"}))) == 4
    )
    assert_right(interpreter, path, source)
    assert compiler("compile", path, source, "sm_90")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("nn.ConvTranspose2d(6, 5, 4, 2, 1)", "2, 6, 5, 7"),
        ("nn.ConvTranspose2d(6, 5, 2, 2)", "1, 6, 4, 3"),
        ("nn.ConvTranspose1d(4, 3, 2, 5, 7, 3)", "2, 4, 9"),
        (
            "nn.ConvTranspose3d(6, 10, (2, 3, 4), (1, 3, 2), 1, (0, 2, 1), 2, dilation=(2, 2, 1))",
            "1, 6, 3, 2, 4",
        ),
    ],
)
def test_a_strided_transposed_convolution_is_one_product(layer, shape, tmp_path, interpreter):
    path = write_problem(tmp_path, "return self.a(x).relu()", f"randn({shape})", f"self.a = {layer}")
    source = Generator(path, "triton").source({})
    assert kernels_of(source).count("matmul") == 1
    assert_right(interpreter, path, source)


def test_offsets_pass_two_to_the_31(tmp_path, interpreter):
    far_rows = (
        "torch.empty_strided((3, 32), (2**30 + 64, 1), dtype=torch.half).normal_()"  # touches few pages
    )
    body = "h = x[None, None]; return x.softmax(-1), x @ x.t(), F.scaled_dot_product_attention(h, h, h)"
    path = write_problem(tmp_path, body, far_rows)
    (x,), results = interpreter("run_on_own_inputs", path, Generator(path, "triton").source({}), path)
    torch.testing.assert_close(results, ModelFile(path).build()(x), atol=2e-2, rtol=2e-3)


@pytest.mark.parametrize("name", ["batched_matmul", "masked_attention"])
def test_tf32_is_used_only_where_the_settings_allow_it(name, tmp_path):
    path = write_family(tmp_path, name)
    assert "tf32" not in Generator(path, "triton").source({})
    with tf32_matmuls(True):
        assert "ieee" not in Generator(path, "triton").source({})


def test_an_overlapping_launch_must_wait_for_its_inputs(tmp_path, compiler):
    path = write_family(tmp_path, "row_sum")
    assert "launch_pdl" not in Generator(path, "triton", "sm_80").source({})
    source = Generator(path, "triton", "sm_90").source({})
    with pytest.raises(WorkerError, match="starts before its inputs are written"):
        compiler("compile", path, source.replace("tl.extra.cuda.gdc_wait()", "pass"), "sm_90")


def test_a_kernel_built_ahead_is_the_one_that_a_launch_builds(tmp_path, compiler):
    path = write_family(tmp_path, "embedding", "bfloat16")
    ((launch, is_same),) = compiler("build_ahead", path, Generator(path, "triton").source({}), "sm_90")
    name, threads, _, overlaps, parameters = launch
    assert is_same and overlaps and name == "map0" and threads % 32 == 0 and parameters >= 3


@pytest.mark.gpu
def test_a_kernel_built_ahead_runs_without_tritons_launcher(tmp_path, monkeypatch):
    from test_generator import load_candidate

    monkeypatch.setattr(triton_build, "BUILT_AHEAD", tmp_path / "built")
    file = ModelFile(write_family(tmp_path, "gated_mlp", "bfloat16"), Placement(device="cuda"))
    model, inputs, target = file.build(), file.inputs(), gpu_target(torch.device("cuda"))
    candidate = load_candidate(tmp_path, Generator(file.path, "triton", target).source({})).cuda()
    candidate.load_state_dict(model.state_dict())
    for each in candidate.executable.gpu_steps:
        triton_build.build_triton_ahead(each.step, each.dtypes, target)
    monkeypatch.setattr("triton.JITFunction.run", None)
    torch.testing.assert_close(candidate(*inputs), model(*inputs), atol=5e-3, rtol=2e-2)


def test_heads_that_shared_memory_cannot_hold_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="shared memory of gfx942"):
        Generator(write_family(tmp_path, "masked_attention", D=1024), "triton", "gfx942")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_compiles_for_hopper_with_wide_loads(name, tmp_path, compiler):
    sizes = {"B": 1, "M": 256, "K": 256, "N": 256, "S": 32 if name == "patch_embedding" else 128, "D": 64}
    path = write_family(
        tmp_path, name, "bfloat16", **{a: sizes[a] for a in FAMILIES[name].sizes if a in sizes}
    )
    source = Generator(path, "triton", "sm_90").source({})
    kernels = compiler("compile", path, source, "sm_90")
    assert kernels[0].load_bits == 128
    assert kernels[0].tensor_cores == ("tl.dot" in source)
    assert not any(kernel.spill_bytes for kernel in kernels)


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_the_greediest_knobs_fit_other_gpus(target, tmp_path, compiler):
    path = write_family(tmp_path, "batched_matmul", "float16", B=1, M=128, N=128, K=1024)
    choices = {"matmul0.tile": "128x128", "matmul0.block_depth": "256", "matmul0.splits": "1"}
    (kernel,) = compiler("compile", path, Generator(path, "triton", target).source(choices), target)
    assert kernel.tensor_cores and kernel.shared_bytes >= 16384


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_right_on_a_gpu(name, tmp_path):
    from test_generator import load_candidate

    target = gpu_target(torch.device("cuda"))
    for turn, sizes in enumerate(({}, odd_sizes(name))):
        path = write_family(tmp_path, name, dtype_for(name, 2 - turn), **sizes)
        source = drawn_source(path, name, target) if turn else Generator(path, "triton", target).source({})
        reference = Reference(Problem(folder=tmp_path, file=path.name), "cuda")
        (folder := tmp_path / str(turn)).mkdir()
        candidate = load_candidate(folder, source).cuda()
        for case in (EXAMPLE, *reference.cases):
            if trial := reference.trial(case):
                candidate.load_state_dict(reference.states[case.new_weights])
                fault = trial.expectation.mismatch(leaves(candidate(*moved(trial.inputs, reference.device))))
                assert fault is None, f"{case.title}: {fault}"
