import pytest
from briefs import correct, make_brief, rejected

from autokernel.agents.diagnosis import bottlenecks, evidence_text, name_bottleneck
from autokernel.backends.vectoriser import vectoriser_report
from autokernel.core.graph import TensorSpec
from autokernel.core.measurement import Counters, KernelCounters, KernelResources
from autokernel.core.metrics import METRICS
from autokernel.core.problem import StoredTensor
from autokernel.runtime.build import build

LOOPS = """
extern "C" void f(float* __restrict a, const float* b, long n) {
  for (long i = 0; i < n; i++)
    a[i] = b[i] * 2;
  for (long j = 0; j < n; j++)
    for (long i = 1; i < n; i++)
      a[i] = a[i - 1] * b[i + j];
}
"""


def on_gpu(ms=4, launches=1, counters=(), **resources):
    plain = {"threads": 256, "registers": 32, "spill_bytes": 0, "shared_bytes": 0, "load_bits": 128}
    kernel = KernelResources(name="k", target="sm_90", **plain | resources)
    attempt = correct(ms=ms, backend="triton", launches=launches, resources=(kernel,))
    return attempt.model_copy(update={"counters": Counters(launches=counters) if counters else None})


def launch(name="k", **values):
    usual = {"duration": 1000, "compute": 20, "memory": 30, "blocks": 4096, "multiprocessors": 132}
    return KernelCounters(name=name, metrics={METRICS[key]: value for key, value in (usual | values).items()})


@pytest.mark.parametrize(
    ("attempt", "tag", "words"),
    [
        (on_gpu(), "bandwidth", "25% of the roofline"),
        (on_gpu(spill_bytes=128), "spills", "128 bytes"),
        (on_gpu(ms=None, spill_bytes=128), "spills", "not timed"),
        (on_gpu(registers=200), "occupancy", "12%, limited by registers"),
        (on_gpu(shared_bytes=200_000), "occupancy", "limited by shared memory"),
        (on_gpu(load_bits=16), "narrow-loads", "16 bits"),
        (on_gpu(launches=3), "fusion", "3 steps"),
        (on_gpu(counters=[launch(blocks=16)]), "small-grid", "16 blocks for 132"),
        (on_gpu(counters=[launch(lanes=4)]), "divergence", "4 of a warp's 32"),
        (on_gpu(counters=[launch(local_loads=10, local_stores=5, instructions=100)]), "spills", "15%"),
        (on_gpu(counters=[launch(barrier=6, cycles_per_issue=10)]), "barriers", "60%"),
        (on_gpu(counters=[launch(long_scoreboard=8, cycles_per_issue=10)]), "latency", "long_scoreboard"),
        (on_gpu(counters=[launch(compute=75, special=75, fma=30)]), "special-functions", "75%"),
        (on_gpu(counters=[launch(memory=85, l2=85, dram=20)], spill_bytes=400), "bandwidth", "of L2"),
        (
            on_gpu(counters=[launch(most_occupancy=12, limit_by_warps=8, limit_by_shared_memory=1)]),
            "occupancy",
            "shared memory",
        ),
        (
            on_gpu(counters=[launch("tiny", duration=10, blocks=1), launch("big", compute=90, tensor=90)]),
            "compute",
            "big: Bound by arithmetic",
        ),
    ],
)
def test_a_gpu_kernels_bottleneck_is_named(tmp_path, attempt, tag, words):
    brief = make_brief(tmp_path, bound="memory")
    assert bottlenecks(brief, attempt)[0] == tag
    assert words in name_bottleneck(brief, attempt).finding
    assert "nan" not in evidence_text(brief, attempt)


@pytest.mark.parametrize(("dtype", "tag"), [("bfloat16", "tensor-cores"), ("float32", "compute")])
def test_tensor_cores_are_advised_only_where_they_keep_the_precision(tmp_path, dtype, tag):
    brief = make_brief(tmp_path)
    stored = StoredTensor(file="x", spec=TensorSpec(shape=(1,), strides=(1,), dtype=dtype))
    problem = brief.hotspot.problem.model_copy(update={"inputs": (stored,)})
    brief = brief.model_copy(update={"hotspot": brief.hotspot.model_copy(update={"problem": problem})})
    assert bottlenecks(brief, on_gpu())[0] == tag


def test_the_vectorisers_report_names_the_candidates_lines(tmp_path):
    report = vectoriser_report([build(LOOPS)], f'import torch\n\nSOURCE = """{LOOPS}"""\n')
    missed, done = report.splitlines()
    assert missed.startswith("line 8 (`for (long i = 1;") and "not vectorised" in missed
    assert done.startswith("line 5 ") and "vectorised with" in done
    brief, attempt = make_brief(tmp_path), correct(vector_bits=0, vectoriser=report)
    assert "line 8" in name_bottleneck(brief, attempt).finding
    assert done in evidence_text(brief, attempt) and "50 GFLOP/s and 2 GB/s" in evidence_text(brief, attempt)
    assert evidence_text(brief, rejected()) == vectoriser_report([tmp_path / "other.so"], "") == ""
