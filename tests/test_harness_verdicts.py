"""Right and wrong Triton kernels in the interpreter, and what a machine with no GPU says of GPU code."""

import json
import shlex

import pytest
from harness_kernels import OPERATORS
from typer.testing import CliRunner

from autokernel.cli.main import app
from autokernel.core.problem import Problem
from autokernel.harness import coverage, stages
from autokernel.harness.evaluate import Harness

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    for name, operator in OPERATORS.items():
        (folder / f"{name}.py").write_text(operator.reference_file())

    def judge(name, *changes, **options):
        problem = Problem(folder=folder, file=f"{name}.py", device="cpu")
        return harness.evaluate(problem, OPERATORS[name].candidate(*changes), **options)

    with Harness() as harness:
        yield judge


@pytest.mark.parametrize("name", OPERATORS)
def test_a_right_kernel_is_accepted(judge, name):
    evaluation = judge(name)
    assert evaluation.accepted, evaluation.reason
    assert (evaluation.timing, evaluation.warnings, evaluation.hardware.device) == (None, (), "cpu")
    assert evaluation.evidence.on_pytorch == (("convolution",) if name == "convolution" else ())


@pytest.mark.parametrize(
    ("name", "edit"), [(n, edit) for n, each in OPERATORS.items() for edit in each.edits]
)
def test_an_edited_kernel_gets_the_right_verdict(judge, name, edit):
    told, *changes = OPERATORS[name].edits[edit]
    evaluation = judge(name, *changes)
    assert evaluation.ran and evaluation.rejected == (told is not None), evaluation.reason
    assert (told or "passed") in evaluation.reason


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ((), "gradients included"),
        (("x) * gain,", "x),"), "the gradient of input[0] differs"),
        (("times(upstream, x * x).sum(0)", "None"), "the gradient of gain differs"),
        (("Square.apply(x, self.gain)", "times(times(x, x), self.gain)"), "autograd.Function"),
    ],
)
def test_gradients_are_compared(judge, changes, told):
    evaluation = judge("gain", *changes, backward=True)
    assert evaluation.accepted == (not changes) and told in evaluation.reason, evaluation.reason


def test_a_kernel_that_insists_on_a_gpu_gets_no_verdict(judge):
    evaluation = judge("gain", "return Square", "assert x.device.type == 'cuda'; return Square")
    assert not evaluation.ran and not evaluation.rejected and "insists on a GPU" in evaluation.reason


def test_a_slow_interpreter_does_less_and_says_so(judge, monkeypatch):
    monkeypatch.setattr(coverage, "_INTERPRETER_BUDGET_S", 1e-6)
    reduced = judge("masked_scan")
    assert reduced.accepted and "on reduced shapes, around n=6" in reduced.reason, reduced.reason
    sampled = judge("batch_statistics")
    assert sampled.accepted and "only 3 programs of each launch" in sampled.reason, sampled.reason
    assert judge("max_with_index", '-float("inf")', "0").rejected
    monkeypatch.setattr(stages, "_INTERPRETED_CALL_S", 0)
    unrun = judge("gain")
    assert not unrun.ran and "in Triton's interpreter" in unrun.reason


def test_a_rejection_s_command_replays_it_and_so_does_its_shrunk_case(tmp_path):
    operator = OPERATORS["masked_scan"]
    files = tmp_path / "réference file.py", tmp_path / "candidate.py"
    files[0].write_text(operator.reference_file())
    files[1].write_text(operator.candidate(*operator.edits["no carry"][1:]))

    def check(*words, code=1):
        result = CliRunner().invoke(app, [*words, "--json"])
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if code == 1 else result.stderr

    command = ["check", *map(str, files), "--device", "cpu", "--seed", "5"]
    first = check(*command)
    assert check(*shlex.split(first["replay"])[1:]) == first
    assert (first["verdict"], first["stage"], first["case"]) == ("reject", "shapes", "shape@n=200")
    shrunk, fault = first["reason"].partition("(--case ")[2].split("): ", 1)
    assert fault in check(*command, "--case", shrunk)["reason"]
    assert "no case of this problem" in check(*command, "--case", "shape@m=3", code=2)
