"""Checks and races a patched model file. Lives in a Worker."""

import contextlib
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autokernel.capture.model_file import ModelFile
from autokernel.capture.placement import resolve
from autokernel.capture.variation import Probe
from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement
from autokernel.core.race import RaceResult
from autokernel.harness.baselines import (
    BASELINES,
    GENERATION_BASELINES,
    GPU_BASELINES,
    VARYING_BASELINES,
    WITH_TF32,
    compile_baseline,
    with_tf32,
)
from autokernel.harness.model_check import ModelCheck
from autokernel.harness.race import EAGER, PATCHED, device_works, race_models, summarise
from autokernel.harness.timing import tf32_policy
from autokernel.harness.token_clock import TokenClock
from autokernel.harness.twins import without_patch
from autokernel.runtime.gate import gates_in
from autokernel.runtime.tf32 import tf32_allowed

_RACE_S = 8
_ROUNDS = 15
_PATIENCE_S = 40
_GPU_POLICY = "device events from idle to idle, launches included; L2 as the same model's last call left it"


class PatchedModel:
    """Call `load`, `check`, `add_baseline` for each of `baseline_names`, then `race`."""

    def load(self, path: Path, device: str | None = None, dtype: str | None = None) -> None:
        """`device` and `dtype` default to what the patch records."""
        file = ModelFile(path, keep_patch=True)
        self._model = file.build()
        gates = gates_in(self._model)
        if not gates:
            raise SetupError(
                f"{path} is not patched. Run `autokernel export --patch FILE` and `git apply FILE` first."
            )
        self._kernels = next(iter(gates.values())).kernels
        # The modules under a generation loop, the one that each step calls last. An encoder lies inside that.
        self._steps = sorted(filter(None, gates), key=len, reverse=True)
        varies = any(getattr(self._kernels, "entry_modules", {}).values())
        recorded = getattr(
            self._kernels, "placement", {"device": "cpu", "dtype": None}
        )  # older patches lack it
        file.placement = resolve(
            Placement(
                device=device or recorded["device"],
                dtype=dtype or recorded["dtype"],
                dynamic=recorded.get("dynamic", False),
            )
        )
        file.place(self._model)
        self._device = torch.device(file.placement.device)
        self._check = ModelCheck(file, self._model, list(gates) if varies else ())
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

    def notes(self) -> list[str]:
        """What the check saw and did not reject."""
        notes = list(self._check.notes)
        if others := [probe.title for probe in self._check.probes[len(self._check.draws) :]]:
            notes.append(f"other shapes were checked too: {', '.join(others)}")
            notes += [
                f"some ran the original code: {miss.reason}" for miss in self._kernels.first_misses.values()
            ]
        if any(self._check.errors):
            patched, eager = self._check.errors
            notes.append(
                f"the largest relative error against fp64 is {patched:.1e}, and eager's is {eager:.1e}"
            )
        return notes

    def graphs_without_kernels(self) -> list[str]:
        """Those that the check met on the inputs that capture saw."""
        return self._first_graphs or []

    def baseline_names(self) -> list[str]:
        if self._device.type == "cpu":
            if self._steps:
                return list(GENERATION_BASELINES)
            return list(VARYING_BASELINES if self._check.other_shapes else BASELINES)
        tensors = [*self._model.parameters(), *tree_leaves(self._check.draws[0])]
        floats = [each for each in tensors if isinstance(each, torch.Tensor) and each.is_floating_point()]
        is_fp32 = bool(floats) and max(floats, key=torch.numel).dtype == torch.float32
        return [*GPU_BASELINES, *(WITH_TF32 if is_fp32 and not tf32_allowed().matmuls else ())]

    def add_baseline(self, name: str) -> None:
        original, draws = without_patch(self._model), self._check.race_draws
        self._contenders[name] = (
            with_tf32(name, original, draws)
            if name in WITH_TF32
            else compile_baseline(name, original, draws, self._steps)
        )

    def is_sound(self) -> bool:
        return device_works(self._device)

    def race(self, skipped: Mapping[str, str]) -> RaceResult:
        hits = self._kernels.stats()["hits"]
        clock, contenders = TokenClock(), self._contenders
        with contextlib.ExitStack() as hooks:
            if self._steps:  # every contender's copy of the module has the same table of hooks
                hooks.enter_context(
                    self._model.get_submodule(self._steps[-1]).register_forward_hook(clock.stamp)
                )
                contenders = {name: clock.timing(name, model) for name, model in contenders.items()}
            samples = race_models(
                contenders,
                self._check.race_draws,
                seconds=_RACE_S,
                device=self._device,
                rounds=_ROUNDS,
                patience_s=_PATIENCE_S,
                shapes_differ=bool(self._check.other_shapes),
            )
        if self._kernels.stats()["hits"] == hits:
            raise RuntimeError("no kernel ran during the race")
        details: dict[str, Any] = {
            "tf32_ms": {name: statistics.median(samples.pop(name)) for name in WITH_TF32 if name in samples},
            "extra_bytes": getattr(self._kernels, "extra_memory", dict)(),  # older patches lack it
            "generation": clock.medians(),
        }
        if self._check.other_shapes:
            details["shapes"] = tuple(Probe(inputs).title for inputs in self._check.race_draws)
        if self._device.type == "cuda":
            details["policy"] = f"{_GPU_POLICY}; {tf32_policy()}"
        return summarise(samples, skipped).model_copy(update=details)

    def _call(self, *inputs: Any) -> Any:
        outputs = self._model(*inputs)
        if self._first_graphs is None:
            self._first_graphs = sorted(self._kernels.unknown_graphs)
        return outputs
