"""The benchmarks of whole models: what counts as a win, and what a stopped run keeps."""

import json

import made_up
import pytest
import torch
from world import run, world_fixture  # noqa: F401

from autokernel.bench import kernelbench
from autokernel.bench.models import field, page
from autokernel.bench.models.figures import ONNX_RUNTIME, Measured, ModelFigures, geometric_mean
from autokernel.core.errors import SetupError
from autokernel.core.race import ModelVerdict
from autokernel.harness.race import summarise
from autokernel.pipeline import stages


def race(**times):
    names = {"compiled": "torch.compile(model)", "onnx": ONNX_RUNTIME}
    return summarise({names.get(name, name): [ms] * 9 for name, ms in times.items()}, {})


def test_kernelbench_counts_only_checked_wins_and_goes_on(world, tmp_path, monkeypatch):
    level = tmp_path / "KernelBench" / "level2"
    level.mkdir(parents=True)
    for name in ("1_wins", "2_loses", "3_wrong", "10_broken"):
        (level / f"{name}.py").write_text("class Model: ...\n")
    verdicts = {
        "1_wins": ModelVerdict(accepted=True, reason="", race=race(patched=10, eager=30, compiled=13)),
        "2_loses": ModelVerdict(accepted=True, reason="", race=race(patched=10, eager=14, compiled=9)),
        "3_wrong": ModelVerdict(accepted=False, reason="it differs"),
    }

    def judge(path, profile, kernel_files, progress):
        world.work("race")
        return verdicts[path.stem], kernel_files

    monkeypatch.setattr("autokernel.pipeline.device_jobs.judge_kernels", judge)
    monkeypatch.setattr(stages, "require_same_sources", lambda session: None)
    world.faults["profile", 3] = SetupError("get_inputs() raised")
    command = ("bench", "kernelbench", tmp_path, "--level", 2, "--minutes", 0.01, "--device", "cpu", "--json")
    [scored] = json.loads(run(*command).stdout)["levels"]
    assert scored["endings"] == {"raced": 2, "failed the model check": 1, "did not run": 1}
    assert scored["fast_0"] == 0.5
    assert list(scored["fast_p_over_eager"].values()) == [0.5, 0.5, 0.25, 0.25]
    assert list(scored["fast_p_over_compile"].values()) == [0.25, 0.25, 0, 0]
    assert json.loads(run(*command).stdout)["levels"] == [scored]
    assert world.done["race"] == 3
    assert "level1" in run("bench", "kernelbench", tmp_path, code=2).stderr


def test_a_larger_sample_holds_the_smaller():
    small, large = (set(kernelbench.sampled(list(range(100)), count, "0")) for count in (10, 60))
    assert len(small) == 10 and small < large


def test_the_page_keeps_its_text_and_a_failure_voids_the_mean(tmp_path):
    measured = Measured(
        race=race(patched=10, eager=30, compiled=20, onnx=8),
        floor_ms=5,
        native_share=0.9,
        peak_bytes={"patched": 1e6, "eager": 2e6},
    )
    good = ModelFigures(name="good", outcome="", hardware=made_up.HARDWARE, measured=measured)
    assert geometric_mean([good]) == pytest.approx(2)
    assert measured.over_onnx_runtime[0] == pytest.approx(0.8)
    file = tmp_path / "page.md"
    prose = "Between `<!-- bench models -->` and `<!-- end of bench models -->`\n"
    file.write_text("Before\n<!-- bench models -->\nstale\n<!-- end of bench models -->\n" + prose)
    page.write_into(file, [good, ModelFigures(name="bad", outcome=r"It failed in \1.")])
    text = file.read_text()
    assert text.startswith("Before\n") and text.endswith(prose) and "stale" not in text
    assert "| 50% | 90% |" in text and r"No figure for bad: It failed in \1." in text
    assert "Geometric mean" not in text


def test_onnx_runtime_computes_the_model():
    model, x = torch.nn.Linear(8, 4).eval(), torch.randn(3, 8)
    [result] = field._onnx_runtime(model, [torch.randn(3, 8)])(x)
    torch.testing.assert_close(result, model(x).detach())
