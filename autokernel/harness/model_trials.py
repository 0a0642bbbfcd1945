"""Tries sets of kernels inside one model that is loaded and traced once. Lives in a Worker."""

import copy
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from autokernel.capture.model_file import ModelFile
from autokernel.core.profile import Placement
from autokernel.harness.model_check import ModelCheck
from autokernel.harness.race import device_works, race_models
from autokernel.runtime.entry import trace
from autokernel.runtime.fingerprint import fingerprint
from autokernel.runtime.varying import Axes

Graphs = dict[str, Callable[..., Any]]  # by fingerprint


class ModelTrials:
    """A variant is the name of a package of kernel files in the folder given to `load`."""

    def load(
        self,
        model_path: Path,
        variants_folder: Path,
        threads: int,
        placement: Placement,
        entry_modules: Mapping[str, Axes],
    ) -> None:
        torch.set_num_threads(threads)
        file = ModelFile(model_path, placement)
        model = file.build()
        sys.path.append(str(variants_folder))
        self._folder, self._device = variants_folder, torch.device(placement.device)
        # A generation is tried on its example alone, since each of its other graphs is slow to trace.
        self._check = ModelCheck(file, model, entry_modules.keys() & {""})
        self._draws = self._check.race_draws
        self._variants: dict[str, Graphs] = {}
        self._active: Graphs = {}
        self._kernel_calls = 0
        # The model is called as a user calls it, with its own hooks, as the patch's gate leaves it.
        for path, axes in (entry_modules or {"": {}}).items():
            module = model.get_submodule(path)
            module.forward = trace(module, self._backend, axes, path)
        self._model = model

    def check(self, variant: str) -> str | None:
        self._keep_only([variant])
        self._kernel_calls = 0
        if fault := self._check.fault(functools.partial(self._run, variant)):
            return fault
        if self._variants[variant] and not self._kernel_calls:
            return "no kernel ran: the model has none of the graphs that the kernels replace"
        return None

    def is_sound(self) -> bool:
        return device_works(self._device)

    def race(self, variants: Mapping[str, str], seconds: float) -> dict[str, list[float]]:
        self._keep_only(variants.values())
        models = {name: functools.partial(self._run, variant) for name, variant in variants.items()}
        with torch.no_grad():  # tracing, building and packing are not part of the race
            for model in models.values():
                for inputs in self._draws:
                    model(*copy.deepcopy(inputs))
        return race_models(
            models,
            self._draws,
            seconds=seconds,
            device=self._device,
            shapes_differ=bool(self._check.other_shapes),
        )

    def _run(self, variant: str, *inputs: Any) -> Any:
        self._active = self._variants[variant]
        return self._model(*inputs)

    def _backend(self, graph_module: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        name = fingerprint(graph_module, example_inputs)

        def run(*args: Any) -> Any:
            program: Any = self._active.get(name)
            if program is None or (hasattr(program, "refusal") and program.refusal(args)):
                return graph_module.forward(*args)
            self._kernel_calls += 1
            return program(*args)

        return run

    def _keep_only(self, variants: Collection[str]) -> None:
        """Frees the other variants' packed weights before any new ones are packed."""
        self._active = {}
        for stale in self._variants.keys() - set(variants):
            del self._variants[stale]
            for module in [name for name in sys.modules if name.partition(".")[0] == stale]:
                del sys.modules[module]
        gc.collect()
        importlib.invalidate_caches()
        for variant in set(variants) - self._variants.keys():
            self._variants[variant] = {
                path.stem.removeprefix("graph_"): importlib.import_module(f"{variant}.{path.stem}").load()
                for path in (self._folder / variant).glob("graph_*.py")
            }
