import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from briefs import correct, make_brief
from typer.testing import CliRunner

from autokernel.agents.builtin import BuiltinJudge
from autokernel.agents.diagnosis import bottlenecks, evidence_text
from autokernel.agents.diagnosis.counters import findings
from autokernel.cli.main import app
from autokernel.core.measurement import Counters
from autokernel.core.metrics import CHIP_METRICS, METRICS
from autokernel.core.problem import Problem
from autokernel.profiling import counted_call, counters, ncu

HERE = Path(__file__).parent
PROBLEM = Problem(folder=HERE / "harness_files", file="reference.py")
NCU = ncu.find_ncu(os.environ)
needs_ncu = pytest.mark.skipif(NCU is None, reason="Nsight Compute is not installed")


def sample(name):
    """The reports that ship with Nsight Compute, wherever its launcher lies beside them."""
    folders = Path(NCU).resolve().parents[:2]
    found = (
        path for f in folders for top in ("", "nsight-compute*/") for path in f.glob(f"{top}extras/samples")
    )
    reports = [report for samples in found for report in samples.glob(f"*/{name}.ncu-rep")]
    return reports[0] if reports else pytest.skip("this Nsight Compute has no sample reports")


@needs_ncu
@pytest.mark.parametrize(
    ("before", "after", "tag", "words"),
    [
        ("sobelDouble", "sobelFloat", "fp64", "fp64"),
        ("transposeCoalesced", "transposeNoBankConflicts", "bank-conflicts", "bank conflicts"),
        ("addConstDouble3", "addConstDouble", "coalescing", "Uncoalesced"),
    ],
)
def test_the_judge_names_what_each_real_report_is_about(tmp_path, before, after, tag, words):
    brief = make_brief(tmp_path)
    flawed, mended = (
        correct(backend="cuda").model_copy(
            update={"counters": Counters(launches=ncu.read_report(sample(name)))}
        )
        for name in (before, after)
    )
    assert words in BuiltinJudge().advise(brief, flawed).finding
    assert bottlenecks(brief, flawed)[0] == tag and tag not in bottlenecks(brief, mended)
    for subject in ("Bound by", "limited by warps", "Stalls", "Coalescing", "Bank conflicts", "Spills"):
        assert subject in evidence_text(brief, flawed)
    assert set(METRICS.values()) - set(flawed.counters.launches[0].metrics) == {METRICS["gmma"]}


@needs_ncu
def test_a_hopper_offers_every_metric():
    listing = subprocess.run(
        [NCU, "--query-metrics", "--chips", "gh100"], capture_output=True, text=True
    ).stdout
    assert counters.offered_in(listing) == list(CHIP_METRICS.values())


@needs_ncu
def test_diagnose_reads_a_report_and_refuses_other_files(tmp_path):
    report = tmp_path / "été [1].ncu-rep"
    report.symlink_to(sample("transposeCoalesced"))
    (kernel,) = json.loads(CliRunner().invoke(app, ["diagnose", str(report), "--json"]).stdout)["kernels"]
    assert (kernel["bound"], kernel["findings"][0]["tag"]) == ("memory", "bank-conflicts")
    assert "Bottleneck: Shared-memory bank" in CliRunner().invoke(app, ["diagnose", str(report)]).stdout
    for path, words in ((__file__, "cannot read"), (tmp_path, "is not a file")):
        refusal = CliRunner().invoke(app, ["diagnose", str(path)])
        assert refusal.exit_code == 2 and words in refusal.stderr


def from_an_h100(name):
    """What `collect` kept for a generated kernel in bf16, with ncu 2025.3."""
    return ncu.parse_table((HERE / "measure_files" / "h100" / f"{name}.csv").read_text())


def test_a_kernel_that_streams_is_bound_by_device_memory():
    (launch,) = from_an_h100("softmax_triton")
    assert launch.metrics.keys() == set(METRICS.values())
    assert launch.metrics[METRICS["bytes_read"]] == pytest.approx(2 * 4096 * 4096, rel=0.01)
    (finding,) = findings([launch])
    assert "bandwidth of device memory" in finding.text


def with_fake_ncu(tmp_path, manner):
    tool = tmp_path / "ncu"
    tool.write_text(f"#!{sys.executable}\n" + (HERE / "measure_files" / "fake_ncu.py").read_text())
    tool.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "FAKE_NCU": manner, "OPENAI_API_KEY": "sk-test"}


def test_a_candidate_is_profiled_with_the_metrics_that_the_chip_offers(tmp_path):
    environment = with_fake_ncu(tmp_path, "works")
    (launch,) = counters.collect(PROBLEM, "# mine", environment, keep=tmp_path / "kept").launches
    assert launch.name == 'scale<a, "b">' and len(launch.metrics) == 5
    assert launch.metrics[METRICS["duration"]] == 25172 and counters.obstacle(environment) is None
    log = (tmp_path / "kept" / "ncu.log").read_text()
    assert "--profile-from-start off" in log and "--clock-control none" in log and "candidate: # mine" in log
    assert METRICS["l2_hits"] not in log and "key: None" in log


@pytest.mark.parametrize("manner", ["no rights", "no rights to run"])
def test_missing_rights_come_with_their_fix(tmp_path, manner):
    found = counters.collect(PROBLEM, "", with_fake_ncu(tmp_path, manner))
    assert "NVreg_RestrictProfilingToAdminUsers=0" in found.unavailable and not found.launches


def test_a_crash_costs_one_candidates_counters(tmp_path):
    found = counters.collect(PROBLEM, "", with_fake_ncu(tmp_path, "crash"))
    assert "error code (11)" in found.failure and found.unavailable is None and not found.launches


def test_a_missing_ncu_comes_with_its_fix(monkeypatch):
    monkeypatch.setattr(ncu, "find_ncu", lambda _: None)
    assert "put it on PATH" in counters.collect(PROBLEM, "").unavailable


def test_one_warm_call_is_profiled(tmp_path, monkeypatch, capsys):
    @contextlib.contextmanager
    def profile():
        print("start")
        yield
        print("stop")

    monkeypatch.setattr(torch.cuda.profiler, "profile", profile)
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    (tmp_path / "problem.json").write_text(PROBLEM.model_copy(update={"device": "cpu"}).model_dump_json())
    source = PROBLEM.path.read_text().replace("class Model", "class ModelNew").replace("ones(", "zeros(")
    (tmp_path / "candidate.py").write_text(source.replace("return x.", "print(int(self.gain[0])); x."))
    with torch.no_grad():
        counted_call.main(tmp_path)
    assert capsys.readouterr().out.split() == ["1", "start", "1", "stop"]


@pytest.mark.gpu
@needs_ncu
def test_ncu_counts_just_the_candidates_launch():
    found = counters.collect(PROBLEM, (HERE / "harness_files" / "with_triton.py").read_text())
    if found.unavailable:
        pytest.skip(found.unavailable)
    assert [launch.name for launch in found.launches] == ["scale"], found.failure
    assert {METRICS[name] for name in ("compute", "memory", "sectors")} <= found.launches[0].metrics.keys()
