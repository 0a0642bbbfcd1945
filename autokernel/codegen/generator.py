"""One problem's space of kernels."""

from pathlib import Path
from typing import cast

from autokernel.codegen.candidate import render
from autokernel.codegen.cpp import printer as cpp_printer
from autokernel.codegen.fusion import Recompute, fuse
from autokernel.codegen.kernels import Contraction, Kernel, reads
from autokernel.codegen.lowering.trace import lower
from autokernel.codegen.triton import printer as triton_printer
from autokernel.core.evaluation import Backend
from autokernel.core.knob import Choices, Knob

_PRINTERS = {"cpp": cpp_printer, "triton": triton_printer}


class Generator:
    """Raises UnsupportedError if it cannot write the problem."""

    def __init__(self, problem_path: Path, backend: Backend) -> None:
        self._backend, self._printer = backend, _PRINTERS[backend]
        self._lowered = lower(problem_path)
        # What feeds a reduction is best stored by a contraction's epilogue, if there is one.
        contracts = any(isinstance(kernel, Contraction) for kernel in self._lowered.kernels)
        levels = ("nothing", "cheap", "all") if contracts else ("cheap", "all", "nothing")
        distinct: dict[object, tuple[str, list[Kernel]]] = {}
        for level in levels:
            kernels = fuse(self._lowered, cast(Recompute, level))
            distinct.setdefault(tuple((k.target, *reads(k)) for k in kernels), (level, kernels))
        self._fusions = dict(distinct.values())
        knobs = [Knob(name="recompute", values=tuple(self._fusions), concern="fusion")]
        knobs += self._printer.knobs(self._fusions[levels[0]])
        self._defaults = {knob.name: knob.values[0] for knob in knobs}
        self.knobs = tuple(knob for knob in knobs if len(knob.values) > 1)
        self.source({})  # so that what the printer refuses is refused now

    def source(self, choices: Choices) -> str:
        """The candidate file. A knob that `choices` leaves out has its default."""
        choices = self._defaults | choices
        printed = self._printer.print_kernels(self._fusions[choices["recompute"]], choices)
        return render(self._lowered, printed, self._backend)
