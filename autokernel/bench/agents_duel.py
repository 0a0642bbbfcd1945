"""One race of kernels that have passed the harness. Lives in a Worker."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from autokernel.capture.model_file import ModelFile, import_file
from autokernel.capture.placement import placed_inputs
from autokernel.core.problem import Problem
from autokernel.core.profile import Placement
from autokernel.core.race import RaceResult
from autokernel.core.record import digest
from autokernel.harness.baselines import BASELINES, GPU_BASELINES, compile_baseline
from autokernel.harness.cases import EXAMPLE, FRESH
from autokernel.harness.examples import Examples
from autokernel.harness.race import EAGER, PATCHED, race_models, summarise

_HEAT_S = 3
_SECONDS = 10


class Duel:
    def race(
        self, problem: Problem, sources: Sequence[str], rivals: Mapping[str, str], folder: Path
    ) -> RaceResult:
        """A heat picks one of `sources`. Only the final counts, so luck in the heat earns nothing."""
        device = torch.device(problem.device or "cpu")
        file = ModelFile(problem.path)
        examples, model = Examples(problem, file, seed=0), file.build()
        model.load_state_dict(examples.states(model)[False])
        model.to(device)
        draws = [
            placed_inputs(examples.draw(case)[1], Placement(device=device.type)) for case in (EXAMPLE, FRESH)
        ]

        @torch.no_grad()
        def built(source: str) -> torch.nn.Module:
            path = folder / f"kernel_{digest(source)}.py"
            path.write_text(source, encoding="utf-8")
            kernel = import_file(path).ModelNew(*file.init_inputs()).to(device).eval()
            kernel.load_state_dict(model.state_dict())
            kernel(*draws[0])
            return kernel

        entrants = {source: built(source) for source in sources}
        heat = race_models(entrants, draws, seconds=_HEAT_S, device=device)
        models: dict[str, Callable[..., Any]] = {
            EAGER: model,
            PATCHED: entrants[min(heat, key=lambda source: statistics.median(heat[source]))],
            **{name: built(source) for name, source in rivals.items()},
        }
        for name in BASELINES if device.type == "cpu" else GPU_BASELINES:
            models[name] = compile_baseline(name, model, draws)
        return summarise(race_models(models, draws, seconds=_SECONDS, device=device), {})
