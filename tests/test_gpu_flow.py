"""Profiling, assembly, the race and the benchmark of a model on a GPU, as far as they run without one."""

import contextlib
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import made_up
import pytest
import torch
from capture_models import capture_module

from autokernel.bench import gpu_kernels, gpu_models
from autokernel.bench.families import write_family
from autokernel.bench.gpu import GpuFigures, bench_gpu
from autokernel.capture.model_file import ModelFile
from autokernel.capture.regions import cut_regions
from autokernel.cli.views import bench_gpu as bench_view
from autokernel.core.errors import SetupError
from autokernel.core.measurement import Timing
from autokernel.core.profile import Ceilings, Placement
from autokernel.core.progress import Progress
from autokernel.harness import baselines
from autokernel.harness.race import summarise
from autokernel.pipeline import assemble
from autokernel.profiling import gpu_trace, measure
from autokernel.profiling.cost import Cost, roofline
from autokernel.profiling.profile import profile_model
from autokernel.runtime.tf32 import tf32_allowed

ROOT = Path(__file__).parent.parent
TINY = {
    "layers": 2,
    "width": 32,
    "hidden": 48,
    "heads": 4,
    "key_heads": 2,
    "batch": 2,
    "tokens": 4,
    "vocabulary": 50,
}


def test_a_trace_gives_each_span_what_it_launched_however_late_that_ran():
    def event(category, start, duration, correlation=None, name=""):
        return {
            "cat": category,
            "name": name,
            "ts": start,
            "dur": duration,
            "args": {"correlation": correlation},
        }

    events = [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", 0, 100, name="autokernel first"),
        event("user_annotation", 5, 90, name="the model's own"),
        event("user_annotation", 200, 100, name="autokernel second"),
        event("gpu_user_annotation", 250, 999, name="autokernel first"),
        *(event("cuda_runtime", 10, 5, 1), event("kernel", 250, 1000, 1)),
        *(event("cuda_driver", 20, 7, 2), event("kernel", 750, 1000, 2)),  # on another stream
        *(event("cuda_runtime", 150, 5, 3), event("gpu_memcpy", 1750, 50, 3)),  # between the spans
    ]
    spans = gpu_trace.launches_by_span(events)
    assert spans["second"] == [[]]
    assert gpu_trace.activity(spans["first"][0], wall_ms=6).model_dump() == pytest.approx(
        {"launches": 2, "busy_ms": 1.5, "launch_ms": 0.012, "queue_ms": 0.97, "idle_share": 0.75}
    )


def test_a_profiler_that_sees_no_gpu_work_leaves_a_note_and_times(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    graphs, _ = capture_module(torch.nn.Linear(4, 4), torch.ones(2, 4))
    times = measure._on_device(measure.Times(graphs, 1, {}, {}), lambda: None, measure._Statements(graphs))
    assert times.gpu is None and "CUPTI" in times.notes[0] and times.total_ms(cut_regions(graphs[0])) > 0


def test_each_dtype_has_its_own_roofline():
    ceilings = Ceilings(flops_per_s=1, memory_bytes_per_s=1, cache_bytes_per_s=1, flops_by_dtype={"tf32": 8})
    assert [roofline(Cost(16, 0, 0, kind), ceilings, 0, 0)[0] for kind in ("tf32", "int8")] == [2000, 16000]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_profile_has_the_gpu_s_figures(dtype, tmp_path):
    placement = Placement(device="cuda", dtype=dtype)
    profile = profile_model(ROOT / "examples/llama_block.py", tmp_path, Progress(), placement)
    assert profile.notes == () and profile.graphs[0].replayable
    assert profile.gpu.launches >= sum(hotspot.calls for hotspot in profile.hotspots if not hotspot.parts)
    assert all(hotspot.host_ms and hotspot.problem.device == "cuda" for hotspot in profile.hotspots)
    assert profile.ceilings.flops_by_dtype.keys() == {"float32", "tf32", "float16", "bfloat16"}


@pytest.mark.parametrize(
    ("replay_ms", "inductor_ms", "expected"),
    [(0, 9, ({"fast", "fair"}, False, True)), (20, 1.5, ({"fast"}, True, False))],
)
def test_assembly_keeps_what_wins_in_the_whole_model(replay_ms, inductor_ms, expected, monkeypatch):
    kernel_ms = {"fast": 1, "fair": 2, "slow": 5}  # ATen takes 3 for each, and plain launches 10 in all

    def model_ms(selection):
        rest = inductor_ms if selection.inductor else 3
        regions = (kernel_ms[name] if name in selection.sources else rest for name in kernel_ms)
        return sum(regions) + (replay_ms if selection.replay else 10)

    trials = SimpleNamespace(
        check=lambda selection: None,
        race=lambda variants, seconds: {name: [model_ms(each)] * 9 for name, each in variants.items()},
    )
    monkeypatch.setattr(assemble, "Trials", lambda *_: contextlib.nullcontext(trials))
    monkeypatch.setattr(assemble, "kernel_files", lambda profile, selection: selection)
    profile = made_up.profile(*(made_up.hotspot(name) for name in kernel_ms))
    profile = profile.model_copy(update={"hardware": profile.hardware.model_copy(update={"device": "cuda"})})
    elites = {
        name: [assemble.Elite("", Timing(reference_ms=3, candidate_ms=ms, speedup=3 / ms, interval=(0, 9)))]
        for name, ms in kernel_ms.items()
    }
    chosen = assemble.assemble(Path("model.py"), profile, elites, Progress())
    assert (set(chosen.sources), chosen.inductor, chosen.replay) == expected


def test_tf32_is_on_only_inside_its_own_contender():
    contender = baselines.with_tf32("eager with TF32", lambda: tf32_allowed().matmuls, [[]])
    assert contender() and not tf32_allowed().matmuls


@pytest.mark.parametrize("name", gpu_models.USUAL_MODELS)
def test_the_benchmark_s_models_run_in_bf16(name, tmp_path):
    file = ModelFile(gpu_models.write_model(tmp_path, name, **TINY), Placement(device="auto", dtype="bf16"))
    result = file.run(file.build(), file.inputs())
    assert result.dtype == torch.bfloat16 and len(result) == 2 and result.isfinite().all()


def test_the_8b_decoder_is_that_large():
    with torch.device("meta"):
        model = gpu_models.networks.Decode(gpu_models.MODELS["llama-8b-decode"][1])
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 1) == 8.0


def test_models_are_held_against_max_autotune_and_a_failure_leaves_no_mean(capsys):
    def figure(name, rivals):
        samples = {"eager": [1.0] * 9, "patched": [2.0] * 9} | {each: [ms] * 9 for each, ms in rivals.items()}
        return gpu_models.model_figure(name, summarise(samples, {baselines.MAX_AUTOTUNE: "no room"}), "")

    raced = [figure("won", {baselines.MAX_AUTOTUNE: 16.0}), figure("lost", {baselines.MAX_AUTOTUNE: 1.0})]
    assert gpu_models.geometric_mean(raced) == pytest.approx(2)
    models = (*raced, figure("alone", {"torch.compile(model)": 9.0}))
    assert gpu_models.geometric_mean(models) is None
    hardware = made_up.profile().hardware
    figures = GpuFigures(
        hardware=hardware, copy_bytes_per_s=1, kernels=(), models=models, geometric_mean=None
    )
    bench_view.show(figures, as_json=False)
    shown = capsys.readouterr().out
    assert "0.50x" in shown and "No figure for alone: max-autotune did not run: no room" in shown


@pytest.mark.parametrize(
    ("backend", "device"), [("cpp", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]
)
def test_a_kernel_is_held_against_a_copy(backend, device, tmp_path):
    machine = gpu_kernels.Machine(gpu_kernels.describe_hardware(torch.device(device)), 1e9)
    figure = gpu_kernels.bench_kernel(write_family(tmp_path, "row_sum"), "row_sum", backend, machine, tries=2)
    assert figure.failure is None and figure.bytes == 4 * (10 * 200 + 10)
    assert figure.share_of_copy == pytest.approx(figure.bytes / (figure.time_ms / 1e3) / 1e9)


def test_the_benchmark_refuses_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("autokernel.bench.gpu.has_gpu", lambda: False)
    for only, cause in ((["gpt"], "--only gpt is unknown"), ([], "needs a GPU")):
        with pytest.raises(SetupError, match=cause):
            bench_gpu(tmp_path / "bench", only, 1, 1, Progress())
    assert not (tmp_path / "bench").exists()


def test_a_step_of_the_gpu_check_that_hangs_or_fails_hides_no_other(tmp_path, capsys):
    script = runpy.run_path(str(ROOT / "scripts/gpu-check"))
    check = script["Check"](tmp_path, tmp_path, on_gpu=False)

    def hang():
        check.deadline = time.monotonic() + 0.1
        check.run("sleep", "600")

    check.optimize, check.export = hang, lambda: check.run("sh", "-c", "echo the cause >&2; exit 3")
    check.tests = lambda: "all well"
    assert not script["run_steps"](check, ["optimize", "export", "tests"], time.monotonic() + 600)
    hung, failed, passed, _ = capsys.readouterr().out.splitlines()
    assert "FAILED" in hung and "exit code 3: the cause" in failed and passed.split()[:2] == ["tests", "ok"]
