"""What was measured of each model, and the ratios that follow."""

import statistics
from collections.abc import Sequence

from autokernel.core.profile import Hardware
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.harness.race import PATCHED
from autokernel.harness.timing import paired_speedup

FROZEN = "torch.compile(model) with TORCHINDUCTOR_FREEZING=1 TORCHINDUCTOR_CPP_WRAPPER=1"
ONNX_RUNTIME = "ONNX Runtime"

Ratio = tuple[float, tuple[float, float]]


class Measured(Record):
    race: RaceResult
    floor_ms: float
    native_share: float
    peak_bytes: dict[str, int]  # of one warm call, for the patched and the eager model
    first_result_s: tuple[float, float] | None = None  # patched, and compiled; both with warm disk caches

    def median_ms(self, name: str) -> float | None:
        return statistics.median(self.race.samples_ms[name]) if name in self.race.samples_ms else None

    @property
    def over_pytorch(self) -> Ratio:
        samples = self.race.samples_ms
        best = min(
            samples.keys() - {PATCHED, ONNX_RUNTIME}, key=lambda name: statistics.median(samples[name])
        )
        return paired_speedup(samples[best], samples[PATCHED])

    @property
    def over_onnx_runtime(self) -> Ratio | None:
        samples = self.race.samples_ms
        return paired_speedup(samples[ONNX_RUNTIME], samples[PATCHED]) if ONNX_RUNTIME in samples else None


class ModelFigures(Record):
    name: str
    outcome: str
    hardware: Hardware | None = None
    search_minutes: float = 0.0
    optimize_minutes: float | None = None  # the whole command. None if it was stopped and went on
    measured: Measured | None = None


def geometric_mean(models: Sequence[ModelFigures]) -> float | None:
    """None unless every model has a figure: leaving out a failure would flatter the rest."""
    speedups = [model.measured.over_pytorch[0] for model in models if model.measured]
    return statistics.geometric_mean(speedups) if models and len(speedups) == len(models) else None
