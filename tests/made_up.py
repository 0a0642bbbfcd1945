"""Made-up profiles and evaluations for the tests of the search and of sessions."""

from pathlib import Path

from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.core.profile import Ceilings, Hardware, Hotspot, ModelIdentity, Profile
from autokernel.core.race import ModelVerdict, RaceResult

HARDWARE = Hardware(device="cpu", name="Test CPU", vector_isa="AVX2", threads=2, torch_version="2")
REJECTED = Evaluation(stage="smoke", reason="wrong values")


def hotspot(name, *, eager_ms=10.0, floor_ms=1.0, calls=1, parts=(), folder=Path()):
    return Hotspot(
        id=name,
        name=name,
        grain="coarse" if parts else "fine",
        parts=parts,
        occurrences=(),
        problem=Problem(folder=folder, file=f"{name}.py"),
        calls=calls,
        share=0.3,
        eager_ms=eager_ms,
        floor_ms=floor_ms,
        flops=1000,
        bytes=1000,
        bound="compute",
        shapes=(),
        source_lines=(),
    )


def profile(*hotspots, hardware=HARDWARE, identity=None):
    return Profile(
        identity=identity or ModelIdentity(sources={}, weights=""),
        hardware=hardware,
        ceilings=Ceilings(flops_per_s=1e11, memory_bytes_per_s=1e10, cache_bytes_per_s=1e11),
        signature="()",
        dtype="float32",
        eager_ms=30,
        graphs=(),
        hotspots=hotspots,
    )


def correct(ms, *, reference_ms=10.0, accumulators=4):
    speedup = ms and reference_ms / ms
    timing = ms and Timing(
        reference_ms=reference_ms, candidate_ms=ms, speedup=speedup, interval=(speedup, speedup)
    )
    evidence = Evidence(backend="cpp", launches=1, accumulators=accumulators)
    return Evaluation(stage=None, reason="", timing=timing, evidence=evidence)


def raced(ms):
    """Against a best baseline of 20 ms."""
    race = RaceResult(
        samples_ms={"eager": (30,), "torch.compile": (20,), "patched": (ms,)},
        skipped={},
        best_baseline="torch.compile",
        eager_ms=30,
        compile_ms=20,
        optimized_ms=ms,
        speedup=20 / ms,
        interval=(19 / ms, 21 / ms),
    )
    return ModelVerdict(accepted=True, reason="matches", race=race)
