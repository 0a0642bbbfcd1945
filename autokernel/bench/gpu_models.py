"""Whole models, optimized as a user would, against torch.compile's max-autotune."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autokernel.bench import networks
from autokernel.bench.sessions import run_session
from autokernel.core.errors import SetupError
from autokernel.core.events import Budget
from autokernel.core.progress import Progress
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.core.settings import Settings
from autokernel.harness.baselines import MAX_AUTOTUNE
from autokernel.harness.timing import paired_speedup
from autokernel.sandbox.worker import WorkerError

_1B = networks.Sizes(16, 2048, 8192, heads=32, batch=1, tokens=1024, vocabulary=128256, key_heads=8)
_BASE = networks.Sizes(12, 768, 3072, heads=12, batch=8, tokens=128, vocabulary=30522)
MODELS: dict[str, tuple[str, networks.Sizes]] = {
    "llama-prefill": ("Prefill", _1B),
    "llama-decode": ("Decode", _1B),
    "bert": ("Bert", _BASE),
    "vit": ("Vit", replace(_BASE, tokens=14, vocabulary=1000)),
    "llama-8b-decode": ("Decode", replace(_1B, layers=32, width=4096, hidden=14336)),
}
USUAL_MODELS = ("llama-prefill", "llama-decode", "bert", "vit")

_MODEL_FILE = """\
from autokernel.bench.networks import {network}, Sizes, build

SIZES = {sizes}


def Model():
    return build({network}, SIZES)


def get_inputs():
    return {network}.inputs(SIZES)
"""


class ModelFigure(Record):
    """Without a race against max-autotune there are no figures, and `outcome` says why."""

    name: str
    outcome: str
    max_autotune_ms: float | None = None
    optimized_ms: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    extra_bytes: int | None = None


def write_model(folder: Path, name: str, **sizes: int) -> Path:
    network, usual = MODELS[name]
    path = folder / f"{name.replace('-', '_')}.py"
    path.write_text(_MODEL_FILE.format(network=network, sizes=replace(usual, **sizes)), encoding="utf-8")
    return path


def bench_model(path: Path, name: str, budget: Budget, progress: Progress) -> ModelFigure:
    """Goes on with the session beside `path`, if there is one. Earlier sessions' winners are not recalled."""
    settings = Settings(model_path=path.resolve(), dtype="bfloat16")
    try:
        status = run_session(settings, budget, path.with_suffix(".session"), progress)
    except (SetupError, WorkerError) as error:  # one model must not cost the others' figures
        return ModelFigure(name=name, outcome=str(error))
    return model_figure(name, status.race, status.outcome)


def model_figure(name: str, race: RaceResult | None, outcome: str) -> ModelFigure:
    if race is None:
        return ModelFigure(name=name, outcome=outcome)
    if MAX_AUTOTUNE not in race.samples_ms:
        return ModelFigure(name=name, outcome=f"max-autotune did not run: {race.skipped.get(MAX_AUTOTUNE)}")
    speedup, interval = paired_speedup(race.samples_ms[MAX_AUTOTUNE], race.samples_ms["patched"])
    return ModelFigure(
        name=name,
        outcome=outcome,
        max_autotune_ms=statistics.median(race.samples_ms[MAX_AUTOTUNE]),
        optimized_ms=race.optimized_ms,
        speedup=speedup,
        interval=interval,
        extra_bytes=sum(race.extra_bytes.values()),
    )


def geometric_mean(figures: Sequence[ModelFigure]) -> float | None:
    """None unless every model has a figure: leaving out a failure would flatter the rest."""
    speedups = [figure.speedup for figure in figures if figure.speedup is not None]
    return statistics.geometric_mean(speedups) if figures and len(speedups) == len(figures) else None
