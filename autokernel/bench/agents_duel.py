"""One race of kernels that have passed the harness. Lives in a Worker."""

from collections.abc import Callable, Mapping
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

_SECONDS = 10


class Duel:
    def race(self, problem: Problem, source: str, rivals: Mapping[str, str], folder: Path) -> RaceResult:
        device = torch.device(problem.device or "cpu")
        file = ModelFile(problem.path)
        examples, model = Examples(problem, file, seed=0), file.build()
        model.load_state_dict(examples.states(model)[False])
        model.to(device)
        draws = [
            placed_inputs(examples.draw(case)[1], Placement(device=device.type)) for case in (EXAMPLE, FRESH)
        ]
        models: dict[str, Callable[..., Any]] = {EAGER: model}
        for name, text in {PATCHED: source, **rivals}.items():
            path = folder / f"kernel_{digest(text)}.py"
            path.write_text(text, encoding="utf-8")
            models[name] = kernel = import_file(path).ModelNew(*file.init_inputs()).to(device).eval()
            kernel.load_state_dict(model.state_dict())
        for name in BASELINES if device.type == "cpu" else GPU_BASELINES:
            models[name] = compile_baseline(name, model, draws)
        with torch.no_grad():
            for each in models.values():  # the first call builds
                each(*draws[0])
        return summarise(race_models(models, draws, seconds=_SECONDS, device=device), {})
