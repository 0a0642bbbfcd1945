"""Profiles a model whose only problem is one function, or the model itself. Lives in a worker."""

import shutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from autokernel.capture.function import Function
from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem
from autokernel.core.profile import Hotspot, Profile, Substitution
from autokernel.core.record import digest
from autokernel.core.settings import WHOLE_MODEL
from autokernel.harness.memory import tensors_in
from autokernel.profiling.cost import CPU_ATTENTION, Cost, attention_flops, roofline
from autokernel.profiling.machine import cache_bytes
from autokernel.profiling.profiler import Profiler
from autokernel.runtime.interception import definition, is_plain
from autokernel.runtime.substitution import model_definition, model_settings

_PASSES = 5


class RegionProfiler(Profiler):
    """Call `load`, `choose` and `profile`, in that order."""

    def choose(self, region: str) -> None:
        self._function = None if region == WHOLE_MODEL else Function(region, self._file, self._model)
        self._passes = [
            self._function.record(self._run, self._wait) for _ in range(_PASSES) if self._function
        ]

    def profile(self, folder: Path) -> Profile:
        profile = super().profile(folder)
        if self._function is None:
            hotspots = [self._whole_model(profile, folder)]
        else:
            hotspots = [self._of_calls(self._function, each, profile, folder) for each in self._passes[0]]
        return profile.model_copy(update={"hotspots": tuple(sorted(hotspots, key=lambda h: -h.share))})

    def _of_calls(self, function: Function, signature: str, profile: Profile, folder: Path) -> Hotspot:
        calls = self._passes[0][signature]
        local_files = {(self._file.path.parent / name).resolve() for name in profile.identity.sources}
        seconds = [each for seen in self._passes if signature in seen for each in seen[signature].seconds]
        code = function.function.__code__
        return self._hotspot(
            profile,
            name=function.name,
            problem=function.write_problem(calls, folder, local_files),
            run=lambda: function.interception.original(calls.arguments),
            tensors=list(calls.tensors.values()),
            calls=len(calls.seconds),
            eager_ms=statistics.median(seconds) * 1e3,
            place=f"{Path(code.co_filename).name}:{code.co_firstlineno}: def {function.name}",
            substitution=Substitution(
                function=(function.module_name, function.name),
                definition=definition(function.function),
                signature=signature,
            ),
        )

    def _whole_model(self, profile: Profile, folder: Path) -> Hotspot:
        path, init_inputs = self._file.path, self._file.init_inputs()
        if not is_plain(init_inputs):
            raise SetupError(
                f"{path}: a patch has to build ModelNew too, so get_init_inputs() may hold only numbers, "
                "strings and lists of them. Or name one function with --region."
            )
        for name in profile.identity.sources:
            if not name.startswith(".."):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path.parent / name, folder / name)
        return self._hotspot(
            profile,
            name="model",
            problem=Problem(folder=folder, file=path.name),
            run=self._run,
            tensors=tensors_in([self._inputs, self._model.state_dict()]),
            calls=1,
            eager_ms=profile.eager_ms,
            place=f"{path.name}: {WHOLE_MODEL}",
            substitution=Substitution(
                definition=model_definition(self._model),
                signature=model_settings(self._model),
                init_inputs=repr(init_inputs),
            ),
        )

    def _hotspot(
        self,
        profile: Profile,
        *,
        name: str,
        problem: Problem,
        run: Callable[[], Any],
        tensors: Sequence[torch.Tensor],
        calls: int,
        eager_ms: float,
        place: str,
        substitution: Substitution,
    ) -> Hotspot:
        counter = FlopCounterMode(display=False, custom_mapping={CPU_ATTENTION: attention_flops})
        with torch.no_grad(), counter:
            outputs = tensors_in(run())
        moved = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in (*tensors, *outputs))
        cost = Cost(counter.get_total_flops(), 0, moved, profile.dtype)
        floor_ms, bound = roofline(cost, profile.ceilings, 0, cache_bytes(self._device))
        return Hotspot(
            id=digest(problem.path.read_bytes())[:12],
            name=name,
            grain="fine",
            occurrences=(),
            problem=problem.model_copy(update={"device": self._device.type}),
            calls=calls,
            share=min(1.0, calls * eager_ms / profile.eager_ms),
            eager_ms=eager_ms,
            floor_ms=floor_ms,
            flops=cost.flops,
            bytes=moved,
            bound=bound,
            shapes=tuple(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors),
            source_lines=(place,),
            substitution=substitution,
        )

    def _run(self) -> Any:
        return self._file.run(self._model, self._inputs)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
