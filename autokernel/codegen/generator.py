"""One problem's space of kernels."""

import importlib
from pathlib import Path
from typing import cast

from autokernel.backends import targets
from autokernel.codegen.candidate import render
from autokernel.codegen.cpp.reductions import arrange_reductions
from autokernel.codegen.fusion import Recompute, fuse
from autokernel.codegen.gpu.schedule import tile_programs
from autokernel.codegen.kernels import Contraction, Kernel, Map, reads
from autokernel.codegen.lowering.trace import lower
from autokernel.core.errors import UnsupportedError
from autokernel.core.evaluation import Backend
from autokernel.core.knob import Choices, Knob

_CACHED_ELEMENTS = 2**22  # a pass over a larger tensor costs more than an exponential


class Generator:
    """Raises UnsupportedError if it cannot write the problem. `target` names a GPU, such as "sm_90"."""

    def __init__(self, problem_path: Path, backend: Backend, target: str | None = None) -> None:
        try:
            self._explore(problem_path, backend, target)
        except RecursionError:
            raise UnsupportedError(
                "the generator does not support so deep an expression, such as a join of hundreds of tensors"
            ) from None

    def _explore(self, problem_path: Path, backend: Backend, target: str | None) -> None:
        for_gpu = backend != "cpp"
        self._backend = backend
        self._printer = importlib.import_module(f"autokernel.codegen.{backend}.printer")
        self._target = (targets.find(target or "sm_90"),) if for_gpu else ()
        self._lowered = lower(problem_path, for_gpu)
        outgrows_cache = any(
            kernel.target.size > _CACHED_ELEMENTS and isinstance(kernel, Map)
            for kernel in self._lowered.kernels
        )
        if for_gpu or outgrows_cache:  # arithmetic is cheap beside a pass over memory
            levels = ("all", "cheap", "nothing")
        elif any(isinstance(kernel, Contraction) for kernel in self._lowered.kernels):
            levels = ("nothing", "cheap", "all")  # what feeds a reduction is best stored by an epilogue
        else:
            levels = ("cheap", "all", "nothing")
        distinct: dict[object, tuple[str, list[Kernel]]] = {}
        for level in levels:
            kernels = (tile_programs if for_gpu else fuse)(self._lowered, cast(Recompute, level))
            if not for_gpu:
                kernels = arrange_reductions(kernels, self._lowered.outputs)
            key = tuple(tuple(tensor.name for tensor in (k.target, *reads(k))) for k in kernels)
            distinct.setdefault(key, (level, kernels))
        self._fusions = dict(distinct.values())
        knobs = [Knob(name="recompute", values=tuple(self._fusions), concern="fusion")]
        setting = self._target or (self._lowered.shares_weights,)
        knobs += self._printer.knobs(self._fusions[levels[0]], *setting)
        self._defaults = {knob.name: knob.values[0] for knob in knobs}
        self.knobs = tuple(knob for knob in knobs if len(knob.values) > 1)
        self.source({})  # so that what the printer refuses is refused now

    def source(self, choices: Choices) -> str:
        """The candidate file. A knob that `choices` leaves out has its default."""
        choices = self._defaults | choices
        printed = self._printer.print_kernels(self._fusions[choices["recompute"]], choices, *self._target)
        return render(self._lowered, printed, self._backend)
