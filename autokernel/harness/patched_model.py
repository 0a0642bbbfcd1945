"""Checks and races a patched model file. Lives in a Worker."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autokernel.capture.model_file import ModelFile
from autokernel.capture.placement import resolve
from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement
from autokernel.core.race import RaceResult
from autokernel.harness.baselines import BASELINES, compile_baseline
from autokernel.harness.model_check import ModelCheck, without_patch
from autokernel.harness.race import EAGER, PATCHED, race_models, summarise

_RACE_S = 8
_ROUNDS = 15
_PATIENCE_S = 40


class PatchedModel:
    """Call `load`, `check`, `add_baseline` for each of `baseline_names`, then `race`."""

    def load(self, path: Path, device: str | None = None, dtype: str | None = None) -> None:
        """`device` and `dtype` default to what the patch records."""
        file = ModelFile(path)
        self._model = file.build()
        if not hasattr(self._model.forward, "kernels"):
            raise SetupError(
                f"{path} is not patched. Run `autokernel export --patch FILE` and `git apply FILE` first."
            )
        self._kernels = self._model.forward.kernels
        recorded = getattr(
            self._kernels, "placement", {"device": "cpu", "dtype": None}
        )  # older patches lack it
        file.placement = resolve(
            Placement(device=device or recorded["device"], dtype=dtype or recorded["dtype"])
        )
        file.place(self._model)
        self._check = ModelCheck(file, self._model)
        self._first_graphs: list[str] | None = None
        self._contenders: dict[str, Callable[..., Any]] = {
            PATCHED: self._model,
            EAGER: without_patch(self._model),
        }

    def check(self) -> str | None:
        if fault := self._check.fault(self._call):
            return fault
        if not self._kernels.stats()["hits"]:
            reasons = "; ".join(miss.reason for miss in self._kernels.first_misses.values())
            return f"no kernel ran: {reasons or 'the patch has none'}"
        return None

    def graphs_without_kernels(self) -> list[str]:
        """Those that the check met on the inputs that capture saw."""
        return self._first_graphs or []

    def baseline_names(self) -> list[str]:
        return list(BASELINES)

    def add_baseline(self, name: str) -> None:
        self._contenders[name] = compile_baseline(name, without_patch(self._model), self._check.draws)

    def race(self, skipped: Mapping[str, str]) -> RaceResult:
        hits = self._kernels.stats()["hits"]
        samples = race_models(
            self._contenders, self._check.draws, seconds=_RACE_S, rounds=_ROUNDS, patience_s=_PATIENCE_S
        )
        if self._kernels.stats()["hits"] == hits:
            raise RuntimeError("no kernel ran during the race")
        return summarise(samples, skipped)

    def _call(self, *inputs: Any) -> Any:
        outputs = self._model(*inputs)
        if self._first_graphs is None:
            self._first_graphs = sorted(self._kernels.unknown_graphs)
        return outputs
