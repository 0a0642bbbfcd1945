"""Shares tile programs and choices out among the parts of a GPU language's printer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autokernel.backends.targets import Target
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.gpu.independent import runs_of
from autokernel.codegen.gpu.schedule import knob_prefixes
from autokernel.codegen.kernels import Attention, Kernel, Map, Product
from autokernel.core.knob import Choices, Knob, knob

_MAPS = "map."


@dataclass(frozen=True)
class Language:
    """Its parts name their knobs without a prefix. A product's "method" has the value "dot"."""

    map_knobs: Callable[[list[Map]], list[Knob]]
    product_knobs: Callable[[Product, Target, bool], list[Knob]]  # told whether it is the only kernel
    attention_knobs: Callable[[Attention, Target], list[Knob]]
    print_map: Callable[[str, Map, Choices, Target], Function]
    print_product: Callable[[str, Product, Choices, Target], list[Function | Map]]
    print_attention: Callable[[str, Attention, Choices, Target], list[Function | Map]]
    print_together: Callable[[str, Sequence[Map], Choices, Target], Function] | None = None

    def knobs(self, kernels: Sequence[Kernel], target: Target) -> list[Knob]:
        found = {prefix: self._knobs_of(k, kernels, target) for k, prefix in knob_prefixes(kernels).items()}
        parts = self._parts(kernels, {}, target)
        found[_MAPS] = self.map_knobs([part for part in parts if isinstance(part, Map)])
        if self.print_together and len(runs_of(parts)) < len(parts):
            found[_MAPS].append(knob("independent", "fusion", ("together", "apart")))
        return [
            each.model_copy(update={"name": prefix + each.name}) for prefix in found for each in found[prefix]
        ]

    def functions(self, kernels: Sequence[Kernel], choices: Choices, target: Target) -> list[Function]:
        parts = self._parts(kernels, choices, target)
        if all(isinstance(part, Function) and part.is_library for part in parts):  # that is the baseline
            parts = self._parts(kernels, choices | {"matmul0.method": "dot"}, target)
        own = _own(choices, _MAPS)
        functions: list[Function] = []
        for run in runs_of(parts):
            if isinstance(run, Function):
                functions.append(run)
            elif self.print_together and len(run) > 1 and own.get("independent") != "apart":
                functions.append(self.print_together(f"map{len(functions)}", run, own, target))
            else:
                for part in run:
                    functions.append(self.print_map(f"map{len(functions)}", part, own, target))
        return functions

    def _parts(self, kernels: Sequence[Kernel], choices: Choices, target: Target) -> list[Function | Map]:
        """The contractions as functions, among the Maps that they leave and that were there."""
        prefixes = knob_prefixes(kernels)
        parts: list[Function | Map] = []
        for kernel in kernels:
            if isinstance(kernel, Map):
                parts.append(kernel)
                continue
            # Another fusion than the default one may number its contractions differently.
            defaults = {knob.name: knob.values[0] for knob in self._knobs_of(kernel, kernels, target)}
            name, own = prefixes[kernel].rstrip("."), defaults | _own(choices, prefixes[kernel])
            if isinstance(kernel, Product):
                parts += self.print_product(name, kernel, own, target)
            elif isinstance(kernel, Attention):
                parts += self.print_attention(name, kernel, own, target)
        return parts

    def _knobs_of(self, kernel: Kernel, kernels: Sequence[Kernel], target: Target) -> list[Knob]:
        if isinstance(kernel, Product):
            return self.product_knobs(kernel, target, len(kernels) == 1)
        assert isinstance(kernel, Attention)
        return self.attention_knobs(kernel, target)


def _own(choices: Choices, prefix: str) -> Choices:
    return {name.removeprefix(prefix): value for name, value in choices.items() if name.startswith(prefix)}
