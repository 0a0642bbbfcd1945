"""Real candidates in a real worker. Each faulty one is a correct one with a single edit."""

import contextlib
from pathlib import Path

import pytest
from generator_cases import write_problem
from typer.testing import CliRunner

from autokernel import backends
from autokernel.backends import machine_code
from autokernel.bench.families import write_family
from autokernel.cli.main import app
from autokernel.codegen.generator import Generator
from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem
from autokernel.harness.candidate import FaultError, Source
from autokernel.harness.copies import copies_needed
from autokernel.harness.evaluate import Harness
from autokernel.harness.protocol import Job
from autokernel.harness.race import device_works
from autokernel.harness.reference import Reference
from autokernel.harness.sanitizer import sanitize

FILES = Path(__file__).parent / "harness_files"
PROBLEM = Problem(folder=FILES, file="reference.py")
CTYPES, PROGRAM, TRITON = (
    (FILES / f"with_{kind}.py").read_text() for kind in ("ctypes", "program", "triton")
)


@pytest.fixture(scope="module")
def harness():
    with Harness() as harness:
        yield harness


def edited(source, old, new):
    assert old in source
    return source.replace(old, new)


def test_a_correct_candidate_is_timed(harness):
    evaluation = harness.evaluate(PROBLEM, CTYPES)
    assert evaluation.accepted, evaluation.reason
    assert evaluation.timing.interval[0] <= evaluation.timing.speedup <= evaluation.timing.interval[1]
    assert (evaluation.evidence.backend, evaluation.evidence.launches) == ("cpp", 1)


def test_evidence_counts_a_program_s_steps_but_not_its_preparation(harness, tmp_path):
    (tmp_path / "static.py").write_text(edited(PROBLEM.path.read_text(), "DYNAMIC_DIMS", "UNUSED"))
    evaluation = harness.evaluate(Problem(folder=tmp_path, file="static.py"), PROGRAM)
    assert evaluation.accepted, evaluation.reason
    assert (evaluation.evidence.launches, evaluation.evidence.prepared_bytes) == (2, 24 * 4)
    assert evaluation.evidence.vector_bits >= 128


@pytest.mark.parametrize(
    ("old", "new", "stage", "told"),
    [
        ("out[i] =", "oops[i] =", "smoke", "oops"),
        ("i < count", "i <= count", "smoke", "past the end"),
        ("i < count", "i < count - 1", "smoke", "is nan"),
        ("out[i] =", "x[i] = out[i] = 2 *", "smoke", "changed its input"),
        ("out[i] =", "*(volatile int*)0 = out[i] =", "smoke", "crashed"),
        ("x = x.contiguous()", "return x.relu() * self.gain", "smoke", "no kernel of its own"),
        (" * gain[i % 24]", "", "shapes", "re-drawn weights"),
        ("x.numel())", "min(x.numel(), 192))", "shapes", "within [8:10, 0:24]"),
        ("(x[i] > 0 ? x[i] : 0)", "x[i]", "stability", "signed"),
        (
            "torch.empty_like(x)",
            "self.__dict__.setdefault(str(x.shape), torch.empty_like(x))",
            "determinism",
            "overwrote",
        ),
        (
            "return out",
            "self.calls = getattr(self, 'calls', 0) + 1; return out * (1 + self.calls % 2 * 2e-7)",
            "determinism",
            "differs between two calls",
        ),
        (
            "return out",
            "self.calls = getattr(self, 'calls', 0) + 1; return out * (self.calls < 45)",
            "determinism",
            "after many calls",
        ),
        ("x = x.contiguous()", "pass", "edges", "transposed"),
    ],
)
def test_a_fault_is_found_at_its_stage_and_explained(harness, old, new, stage, told):
    evaluation = harness.evaluate(PROBLEM, edited(CTYPES, old, new))
    assert (evaluation.stage, evaluation.timing) == (stage, None), evaluation.reason
    assert told in evaluation.reason


def test_an_in_place_effect_is_checked_among_the_timed_calls(harness, tmp_path):
    (tmp_path / "in_place.py").write_text(edited(PROBLEM.path.read_text(), "x.relu() *", "x.relu_() *"))
    source = edited(CTYPES, "return out", "given.relu_(); return out").replace("x = x.c", "given, x = x, x.c")
    problem = Problem(folder=tmp_path, file="in_place.py")
    assert harness.evaluate(problem, source).timing
    tiring = "self.calls = getattr(self, 'calls', 0) + 1; self.calls < 45 and given.relu_()"
    (tmp_path / "in_place.py").write_text(edited(problem.path.read_text(), "rand(", "randn("))
    assert (
        "after many calls, input[0] after"
        in harness.evaluate(problem, edited(source, "given.relu_()", tiring)).reason
    )


@pytest.mark.parametrize(
    ("report", "told"),
    [
        ("ERROR SUMMARY: 0 errors", None),
        ("Invalid __global__ read of size 4 bytes\\n=========     at scale+0x70", "size 4 bytes at scale"),
    ],
)
def test_a_sanitizer_s_finding_is_a_fault(tmp_path, report, told):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f'#!/bin/sh\nprintf "========= {report}\\n" > "$6"\nshift 6\nexec "$@"\n')
    tool.chmod(0o755)
    reference = Reference(PROBLEM)
    job = Job(PROBLEM.path, "cpu", reference.states, reference.call_plan, False, 0)
    with pytest.raises(FaultError, match=told) if told else contextlib.nullcontext():
        assert sanitize(str(tool), Source(CTYPES), job, reference.example.inputs, 180) is None


def test_cuda_is_compiled_and_gets_no_verdict_without_a_gpu(tmp_path):
    try:
        backends.require("cuda")
    except SetupError:
        pytest.skip("needs nvcc")
    path = write_family(tmp_path, "row_sum")
    (tmp_path / "candidate.py").write_text(Generator(path, "cuda").source({}))
    result = CliRunner().invoke(app, ["check", str(path), str(tmp_path / "candidate.py"), "--device", "cpu"])
    assert result.exit_code == 2 and "compiled for sm_90, and not run" in result.stderr, result.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("tl.store(out + at,", "tl.store(out + at + (1 << 40),", "raised"),
        ("return out", "torch.empty(1 << 44, device=x.device)", "out of memory"),
        ("scale[lambda", "with torch.cuda.stream(torch.cuda.Stream()): scale[lambda", "differs"),
    ],
)
def test_on_a_gpu_a_fault_costs_one_candidate(harness, old, new, told):
    assert told in harness.evaluate(PROBLEM, edited(TRITON, old, new)).reason
    evaluation = harness.evaluate(PROBLEM, TRITON)
    assert evaluation.timing and evaluation.evidence.resources and evaluation.hardware.device == "cuda"


def test_a_hang_is_rejected():
    with Harness(time_limit_s=5) as harness:
        evaluation = harness.evaluate(PROBLEM, edited(CTYPES, "x = x.contiguous()", "while True: pass"))
    assert "did not finish" in evaluation.reason


def test_a_candidate_file_imports_its_siblings_and_sees_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    (tmp_path / "sibling.py").write_text(CTYPES)
    source = "import os\nfrom sibling import ModelNew\nassert 'OPENAI_API_KEY' not in os.environ\n"
    (tmp_path / "cándidate.py").write_text(source)
    with Harness() as harness:
        evaluation = harness.evaluate(PROBLEM, source, path=tmp_path / "cándidate.py")
    assert evaluation.accepted, evaluation.reason


def test_triton_is_interpreted_untimed_and_compiled_for_a_target(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    only_interprets = edited(TRITON, "    value =", "    for _ in range(2):\n        break\n    value =")
    with Harness(target="sm_90") as harness:
        good, bad = (harness.evaluate(PROBLEM, source) for source in (TRITON, only_interprets))
    assert good.accepted, good.reason
    assert (good.timing, good.evidence.backend, good.evidence.launches) == (None, "triton", 1)
    assert "compiling for sm_90" in bad.reason


@pytest.mark.parametrize(
    ("weights", "working_set", "copies"),
    [
        (0, 10**9, 8),
        (10**6, 0, 1),
        (10**6, 10**7, 10),
        (10**3, 10**9, 64),
        (10**7, 10**9, 10),
        (10**9, 10**10, 1),
    ],
)
def test_copies_cover_the_working_set_within_their_limits(weights, working_set, copies):
    assert copies_needed(weights, working_set) == copies


X86_LOOP = """
  10:\tvmovups (%rdi),%ymm2
  14:\tvaddps %ymm5,%ymm2,%ymm2
  18:\tvfmadd231ps (%rsi),%ymm2,%ymm0
  1c:\tvaddps %ymm2,%ymm1,%ymm1
  20:\tjne    10 <step+0x10>
  24:\tvfmadd231ps %ymm2,%ymm2,%ymm7
"""
ARM_LOOP = """
  10:\tldr\tq2, [x0]
  14:\tprfm\tpldl1keep, [x0, #256]
  18:\tfmla\tv0.4s, v2.4s, v3.s[0]
  1c:\tfadd\tv1.4s, v1.4s, v2.4s
  20:\tb.ne\t10 <step+0x10>  // b.any
"""


def test_machine_code_is_read_for_both_architectures():
    assert machine_code.read([X86_LOOP]) == (256, 2, False)
    assert machine_code.read([ARM_LOOP]) == (128, 2, True)


def test_a_missing_compiler_is_a_setup_error(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match="no-such-compiler"):
        backends.require("cpp")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("return F.binary_cross_entropy(x, y)", "torch.rand(4, 8), torch.rand(4, 8)"),
        ("return F.scaled_dot_product_attention(x, y, z)", "randn(2, 2, 64, 64).half(), " * 3),
    ],
)
def test_no_case_costs_the_reference_its_gpu(body, inputs, tmp_path):
    path = write_problem(tmp_path, body, inputs)
    reference = Reference(Problem(folder=tmp_path, file=path.name), "cuda")
    assert sum(reference.trial(case) is not None for case in reference.cases) > 8
    assert device_works(reference.device)
