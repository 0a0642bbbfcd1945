"""Right arithmetic in another order passes every case; slightly wrong arithmetic does not."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from autokernel.core.errors import SetupError
from autokernel.core.graph import TensorSpec
from autokernel.core.problem import Problem, StoredTensor
from autokernel.harness.compare import compare, leaves
from autokernel.harness.degenerate import warnings_about
from autokernel.harness.precision import Float64Mode
from autokernel.harness.reference import Reference

REFERENCE = """
import torch
import torch.nn.functional as F
{extra}
class Model(torch.nn.Module):
    def forward(self, *x):
        return {body}
def get_inputs():
    return [{inputs}]
"""


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of tiny operations wait for a thread pool on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def reference(folder, body, inputs, extra="", stored=None):
    (folder / "reference.py").write_text(REFERENCE.format(body=body, inputs=inputs, extra=extra))
    return Reference(Problem(folder=folder, file="reference.py", inputs=stored))


def trials(reference):
    return [reference.example, *filter(None, map(reference.trial, reference.cases))]


def faults(reference, candidate):
    found = {t.title: t.expectation.mismatch(leaves(candidate(*t.inputs))) for t in trials(reference)}
    return {title: fault for title, fault in found.items() if fault}


def chained_matmul(a, b):
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    for column, row in zip(a.double().numpy().T[:, :, None], b.double().numpy(), strict=True):
        total = (total + column * row).astype(np.float32)
    return torch.from_numpy(total)


def chained_mean(x):
    return torch.from_numpy(x.numpy().cumsum(-1)[..., -1:]) * (1 / x.shape[-1])


def two_pass_layer_norm(x):
    centred = x - chained_mean(x)
    return centred * torch.rsqrt(chained_mean(centred * centred) + 1e-12)


def rough(values):
    """Up to three ulp off."""
    steps = torch.randint(-3, 4, values.shape, generator=torch.Generator().manual_seed(0))
    return values * (1 + steps * 2.0**-23)


def online_attention(q, k, v):
    top, total, result = torch.full((len(q), 1), -math.inf), 0, 0
    for scores, value in zip(chained_matmul(q * 0.125, k.T).T[:, :, None], v, strict=True):
        new_top = top.maximum(scores)
        decay, weight = (top - new_top).exp(), rough((scores - new_top).exp())
        top, total, result = new_top, total * decay + weight, result * decay + weight * value
    return result / total


@pytest.mark.parametrize(
    ("body", "inputs", "candidate"),
    [
        ("x[0] @ x[1]", "torch.randn(8, 4608), torch.randn(4608, 32)", chained_matmul),
        ("x[0] @ x[1]", "torch.rand(1, 4608), torch.rand(4608, 2)", chained_matmul),
        ("F.layer_norm(x[0], (377,), eps=1e-12)", "torch.randn(40, 377)", two_pass_layer_norm),
        ("F.layer_norm(x[0], (4608,), eps=1e-12)", "torch.randn(40, 4608)", two_pass_layer_norm),
        ("F.gelu(x[0])", "torch.randn(9, 99)", lambda x: 0.5 * x * (1 + rough(torch.erf(x * 0.5**0.5)))),
        (
            "torch.softmax(x[0] @ x[1].T / 8, -1) @ x[2]",
            "torch.randn(200, 64), torch.randn(96, 64), torch.randn(96, 64)",
            online_attention,
        ),
    ],
)
def test_another_order_of_operations_passes(tmp_path, body, inputs, candidate):
    assert faults(reference(tmp_path, body, inputs), candidate) == {}


@pytest.mark.parametrize(
    ("body", "inputs", "candidate"),
    [
        ("x[0].softmax(-1)", "torch.rand(2, 16384)", torch.zeros_like),
        ("x[0].half().softmax(-1)", "torch.rand(2, 16384)", lambda x: torch.zeros_like(x).half()),
        ("F.gelu(x[0])", "torch.randn(9, 99)", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        ("x[0] @ x[1]", "torch.randn(8, 4608), torch.randn(4608, 32)", lambda a, b: a.half().float() @ b),
        ("x[0].argmax(-1)", "torch.randn(9, 99)", lambda x: x.abs().argmax(-1)),
    ],
)
def test_an_approximation_fails_on_the_example(tmp_path, body, inputs, candidate):
    assert "the example inputs" in faults(reference(tmp_path, body, inputs), candidate)


def quantised(x):
    scale = (x.float().abs().amax(-1, True).clamp(min=1e-4) / 127).to(x.dtype)
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8)


def attention_rounded_once(x, weight):
    q = (x.float() @ weight.float() * 0.3).bfloat16().float()
    return ((q @ q.flip(0).T).softmax(-1) @ x.float()).bfloat16()


@pytest.mark.parametrize(
    ("body", "inputs", "right", "wrong"),
    [
        (
            "(x[0] / (x[0].abs().amax(-1, True).clamp(min=1e-4) / 127)).round().clamp(-127, 127).char()",
            "torch.randn(16, 300).bfloat16()",
            quantised,
            lambda x: quantised(x).clamp(-126, 120),
        ),
        (
            "x[0].softmax(-1).topk(2)[1]",
            "torch.randn(16, 8)",
            lambda x: x.sort(descending=True, stable=True)[1][:, :2],
            lambda x: x.abs().topk(2)[1],
        ),
        ("x[0].round()", "torch.randn(9, 99)", torch.round, lambda x: (x + 0.5).floor()),
        ("x[0] * x[1]", "torch.randn(9), 1.0", torch.mul, lambda x, _: x),
        (
            "(x[0] * x[1]).sum(-1) / x[1].sum(-1).clamp(min=1)",
            "torch.randn(9, 99), torch.rand(9, 99) > 0.5",
            lambda x, mask: ((x * mask).sum(-1) / mask.sum(-1)).nan_to_num(),
            lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        ),
        (
            "((q := x[0] @ x[1] * 0.3) @ q.flip(0).T).softmax(-1) @ x[0]",
            "torch.randn(300, 16).bfloat16(), torch.randn(16, 16).bfloat16() / 4",
            attention_rounded_once,
            lambda x, weight: attention_rounded_once(x, weight).index_fill(0, torch.tensor(299), 0),
        ),
        (
            "x[0].transpose(0, 1).view(-1) * 3",
            "torch.randn(9, 5).T",
            lambda x: x.T.flatten() * 3,
            lambda x: x.flatten() * 3,
        ),
    ],
)
def test_ties_masks_and_arguments_tell_right_from_wrong(tmp_path, body, inputs, right, wrong):
    solved = reference(tmp_path, body, inputs)
    assert faults(solved, right) == {} != faults(solved, wrong) and not solved.caveats


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("(x[0] - x[0].amax(-1, True)).relu()", "is a constant"),
        ("(x[0] - x[0].mean(-1, True)).sum(-1)", "zero but for rounding"),
        ("x[0].relu()", "equals an input"),
        ("x[0].softmax(-1)", ""),
    ],
)
def test_a_degenerate_problem_is_pointed_out(tmp_path, body, told):
    warnings = warnings_about(reference(tmp_path, body, "torch.rand(4, 3000)"))
    assert len(warnings) == bool(told) and told in "".join(warnings)


def test_masked_out_scores_do_not_hide_errors_in_the_others():
    scores = torch.linspace(-1, 1, 64).reshape(8, 8)
    mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    assert compare(scores * 1.01 + mask, scores + mask, scores.double() + mask) is not None


def test_nan_and_infinities_must_be_in_the_same_places():
    right = torch.tensor([1.0, math.nan, math.inf])
    assert compare(right.clone(), right, right.double()) is None
    for wrong in ([math.nan, math.nan, math.inf], [1.0, 0.0, math.inf], [1.0, math.nan, -math.inf]):
        assert "1 of 3" in compare(torch.tensor(wrong), right, right.double())


def test_every_output_counts_and_the_reason_says_where():
    x = torch.ones(4, 8)
    tail = x.clone()
    tail[:, 6:] = 2
    right = {"first": x, "rest": (None, x)}
    reason = compare({"first": x, "rest": (None, tail)}, right, right)
    assert "output['rest'][1] differs in 8 of 32 elements, within [0:4, 6:8]" in reason
    assert "reference returns" in compare({"first": x}, right, right)
    assert "plain torch.Tensor" in compare(torch.nn.Parameter(x), x, x)


def test_float64_mode_overrides_a_named_precision():
    x = torch.tensor(1 + 2.0**-40, dtype=torch.float64)
    with Float64Mode():
        result = torch.ops.aten._to_copy(x, dtype=torch.float32) + torch.zeros(())
    assert result.item() == x.item()


def test_stored_indices_and_masks_stay_valid(tmp_path):
    def stored(name, tensor, **domain):
        save_file({"tensor": tensor}, tmp_path / name)
        spec = TensorSpec(shape=tensor.shape, strides=tensor.stride(), dtype=str(tensor.dtype)[6:])
        return StoredTensor(file=name, spec=spec, **domain)

    inputs = (
        stored("indices", torch.zeros(200, dtype=torch.int64), valid_range=(0, 4)),
        stored("mask", torch.tensor([0.0, -1e9] * 100), is_mask=True),
    )
    drawn = trials(reference(tmp_path, "x[0] + x[1]", "", stored=inputs))
    assert {index for trial in drawn for index in trial.inputs[0].tolist()} == {0, 1, 2, 3, 4}
    assert {value for trial in drawn for value in trial.inputs[1].tolist()} == {0.0, -1e9}


def test_a_mask_that_hid_nothing_cannot_be_ignored(tmp_path):
    masked = reference(tmp_path, "x[0] * x[1]", "torch.rand(4, 9), torch.ones(4, 9, dtype=torch.bool)")
    assert faults(masked, lambda x, mask: x * mask) == {}
    assert faults(masked, lambda x, mask: x) != {}


def test_a_view_that_the_reference_misreads_is_skipped(tmp_path):
    assumes_strides = reference(tmp_path, "x[0].as_strided((4, 9), (9, 1)) * 2", "torch.rand(4, 9)")
    assert faults(assumes_strides, lambda x: x * 2) == {}


def test_cases_outside_the_reference_s_domain_are_skipped_or_made_positive(tmp_path):
    drawn = trials(
        reference(tmp_path, "x[0].view(-1, 8).log()", "torch.rand(16)", "DYNAMIC_DIMS = {0: {0: 'n'}}")
    )
    assert {len(trial.inputs[0]) for trial in drawn} == {0, 8, 16, 32}
    assert any("large values (about 100), made positive" in trial.title for trial in drawn)


@pytest.mark.parametrize(
    ("body", "extra", "cause"),
    [
        ("x[0] + torch.rand(4)", "", "random numbers"),
        ("x[1]", "", "IndexError"),
        ("x[0] + 1", "DYNAMIC_DIMS = {0: {3: 'n'}}", "DYNAMIC_DIMS"),
    ],
)
def test_a_bad_reference_is_a_setup_error(tmp_path, body, extra, cause):
    with pytest.raises(SetupError, match=cause):
        reference(tmp_path, body, "torch.rand(4)", extra)
