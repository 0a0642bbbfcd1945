"""Made-up briefs and attempts for the tests of coders and judges."""

from autokernel.agents.roles import Attempt, Brief
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.core.profile import Ceilings, Hardware, Hotspot

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(48, 64)

    def forward(self, x):
        return torch.relu(self.linear(x))


def get_inputs():
    return [torch.randn(16, 48)]
"""


def make_brief(folder, *, bound="compute", floor_ms=1.0, **fields):
    """A region of 100 MFLOP and 4 MB, on a machine of 100 GFLOP/s and 10 GB/s."""
    (folder / "problem.py").write_text(PROBLEM)
    hotspot = Hotspot(
        id="h1",
        name="linear, relu",
        grain="fine",
        occurrences=(),
        problem=Problem(folder=folder, file="problem.py"),
        calls=1,
        share=0.5,
        eager_ms=5,
        floor_ms=floor_ms,
        flops=100_000_000,
        bytes=4_000_000,
        bound=bound,
        shapes=(),
        source_lines=(),
    )
    return Brief(
        hotspot=hotspot,
        hardware=Hardware(device="cpu", name="Test CPU", vector_isa="AVX2", threads=4, torch_version="2.13"),
        ceilings=Ceilings(flops_per_s=100e9, memory_bytes_per_s=10e9, cache_bytes_per_s=80e9),
        backend="cpp",
        **fields,
    )


def correct(source="", *, ms=2.0, choices=None, advice=None, **evidence):
    timing = ms and Timing(reference_ms=5, candidate_ms=ms, speedup=5 / ms, interval=(5 / ms, 5 / ms))
    seen = Evidence(**{"backend": "cpp", "launches": 1, "vector_bits": 256, "accumulators": 12} | evidence)
    evaluation = Evaluation(stage=None, reason="", timing=timing, evidence=seen)
    return Attempt(source=source, choices=choices, evaluation=evaluation, advice=advice)


def rejected(source="", *, stage="smoke", reason="wrong", advice=None):
    return Attempt(source=source, evaluation=Evaluation(stage=stage, reason=reason), advice=advice)
