import copy
import random
import re

import pytest
import torch
from generator_cases import CASES, CPP_CASES, write_problem

from autokernel.capture.model_file import ModelFile, import_file
from autokernel.codegen.cpp.schedule import vector_unit
from autokernel.codegen.generator import Generator
from autokernel.codegen.lowering import trace
from autokernel.core.errors import UnsupportedError


def load_candidate(folder, source):
    path = folder / "candidate.py"
    path.write_text(source)
    return import_file(path).ModelNew()


def with_lanes(source, lanes):
    return source.replace("#include", f"#define AK_LANES {lanes}\n#include", 1)


def assert_computes_the_problem(path, source):
    file = ModelFile(path)
    model, inputs = file.build(), file.inputs()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
        expected = copy.deepcopy(model).double()(
            *(x.double() if x.is_floating_point() else x for x in inputs)
        )
        candidate = load_candidate(path.parent, source)
        candidate.load_state_dict(model.state_dict())
        torch.testing.assert_close(candidate(*inputs), expected, check_dtype=False, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", CASES | CPP_CASES)
def test_default_and_random_schedules_are_right(name, tmp_path):
    path = write_problem(tmp_path, *(CASES | CPP_CASES)[name])
    generator = Generator(path, "cpp")
    draw = random.Random(name)
    for choices in ({}, {knob.name: draw.choice(knob.values[1:]) for knob in generator.knobs}):
        assert_computes_the_problem(path, generator.source(choices))


@pytest.mark.parametrize(("product", "lanes"), [("self.a(x)", 16), ("self.a(x)", 4), ("x @ self.b", 8)])
def test_narrow_weights_give_the_same_bits_whatever_they_hold(product, lanes, tmp_path):
    init = "self.a, self.b = nn.Linear(300, 210), nn.Parameter(randn(300, 210))"
    path = write_problem(tmp_path, f"return {product}", "randn(13, 300)", init)
    assert "pack_narrow" not in Generator(path, "cpp").source({})
    path.write_text(path.read_text() + "\nFITS_BFLOAT16 = ['a.weight', 'b']\n")
    generator, file = Generator(path, "cpp"), ModelFile(path)
    sources = [with_lanes(generator.source(c), lanes) for c in ({}, {"matmul0.weights": "wide"})]
    assert ["pack_narrow" in source for source in sources] == [True, False]
    kernels, state = [load_candidate(tmp_path, source) for source in sources], file.build().state_dict()
    rounded = {name: weight.bfloat16().float() for name, weight in state.items()}
    mixed = copy.deepcopy(rounded)
    mixed["a.weight"][-1, -1] = mixed["b"][-1, -1] = 1 + 2**-23
    x, results = file.inputs()[0], []
    x[:, -1] = 1e4
    for weights in (state, rounded, mixed):
        for kernel in kernels:
            kernel.load_state_dict(weights)
        narrow, wide = (kernel(x) for kernel in kernels)
        assert torch.equal(narrow, wide) and not any(torch.equal(wide, other) for other in results)
        results.append(wide)


@pytest.mark.parametrize(
    "lanes", sorted({4, 8, 16} - {vector_unit()[0]})
)  # the test above has the native one
@pytest.mark.parametrize("name", ["linear", "attention", "rotary", "layer_norm"])
def test_one_source_serves_every_vector_width(name, lanes, tmp_path):
    path = write_problem(tmp_path, *CASES[name])
    source = Generator(path, "cpp").source({})
    assert_computes_the_problem(path, with_lanes(source, lanes))


@pytest.mark.parametrize(
    ("name", "steps"), [("linear", 1), ("layer_norm", 1), ("embedding", 1), ("conv", 2), ("gated", 4)]
)
def test_chains_fuse_and_weights_are_prepared(name, steps, tmp_path):
    source = Generator(write_problem(tmp_path, *CASES[name]), "cpp").source({})
    assert len(load_candidate(tmp_path, source).program.steps) == steps


@pytest.mark.parametrize("name", ["transposed", "grouped_reductions"])
def test_what_follows_a_convolution_gathers_nothing(name, tmp_path):
    source = Generator(write_problem(tmp_path, *CPP_CASES[name]), "cpp").source({})
    after_staging = [step for step in source.split("AK_STEP(")[1:] if step.startswith(("convolve", "reduce"))]
    assert after_staging and not re.search(r"per_lane|scatter", "".join(after_staging))


def test_weights_may_have_the_names_of_the_generators_buffers(tmp_path):
    init = "self.x0, self.t1 = nn.Parameter(randn(7)), nn.Parameter(randn(7))"
    path = write_problem(tmp_path, "return x.sum(0) * self.x0 + self.t1", "randn(3, 7)", init)
    assert_computes_the_problem(path, Generator(path, "cpp").source({}))


def test_an_index_out_of_range_raises_as_in_pytorch(tmp_path):
    candidate = load_candidate(
        tmp_path, Generator(write_problem(tmp_path, *CASES["embedding"]), "cpp").source({})
    )
    for bad in (50, -1):
        with pytest.raises(IndexError):
            candidate(torch.full((2, 9), bad))


def test_elementary_functions_are_good_to_a_few_ulp(tmp_path):
    functions = ["exp", "log", "tanh", "erf", "sigmoid", "log1p", "expm1"]
    magnitudes = torch.cat([torch.logspace(-44, 38, 20_000), torch.linspace(0, 90, 200_000)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    body = "return " + ", ".join(f"x.{function}()" for function in functions)
    path = write_problem(tmp_path, body, f"randn({len(x)})")
    results = load_candidate(tmp_path, Generator(path, "cpp").source({}))(x)
    actual = dict(zip(functions, results, strict=True))
    expected = {function: getattr(x.double(), function)().float() for function in functions}
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=1e-37, equal_nan=True)


def test_a_nan_passes_through_either_side_of_a_maximum(tmp_path):
    body = "return x.maximum(y), x.minimum(y), x.clamp(-1, 2), x.clamp(max=y), x.clamp(y, -y), x.relu()"
    problem = write_problem(tmp_path, body, "randn(6, 1), randn(6)")
    y = torch.tensor([-torch.inf, -2, 0, 3, torch.inf, torch.nan])
    actual = load_candidate(tmp_path, Generator(problem, "cpp").source({}))(y[:, None], y)
    expected = ModelFile(problem).build()(y[:, None], y)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("body", "inputs", "cause"),
    [
        ("return x.sort().values", "randn(4, 4)", "sort"),
        ("return x + 1", "randn(4).half()", "float16"),
        ("return x.add_(1)", "randn(4)", "in-place"),
        ("return F.max_pool2d(x, 2, return_indices=True)", "randn(1, 4, 4)", "main results"),
        ("return torch.cat([x] * 1000)", "randn(4)", "hundreds of tensors"),
    ],
)
def test_what_cannot_be_written_is_named(body, inputs, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        Generator(write_problem(tmp_path, body, inputs), "cpp")


def test_a_long_python_loop_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "_MAX_OPERATIONS", 20)
    with pytest.raises(UnsupportedError, match="more than 20 primitive operations"):
        Generator(write_problem(tmp_path, "for _ in range(10**6): x = -x", "randn(4)"), "cpp")
