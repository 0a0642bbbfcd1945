"""Lists the knobs of a problem's kernels, and hands each kernel to the printer of its kind."""

from collections.abc import Sequence

from autokernel.codegen.candidate import Printed
from autokernel.codegen.cpp.convolutions import printer as convolutions
from autokernel.codegen.cpp.lines import LinePlan, as_lines, line_knobs, line_plan, print_lines
from autokernel.codegen.cpp.maps import map_knobs, print_map
from autokernel.codegen.cpp.products import print_pack, print_product, product_kind
from autokernel.codegen.cpp.schedule import Plan, contraction_knobs, narrowing_knob, plan_for
from autokernel.codegen.cpp.step import joined
from autokernel.codegen.kernels import Contraction, Kernel, Map, Pack, Tensor
from autokernel.core.knob import Choices, Knob


def knobs(kernels: Sequence[Kernel], shares_weights: bool = False) -> list[Knob]:
    found = [
        knob
        for prefix, kernel in _contractions(kernels)
        for knob in _knobs_of(kernel, prefix, shares_weights)
    ]
    packs = {kernel.target: kernel for kernel in kernels if isinstance(kernel, Pack)}
    found += [
        narrowing_knob(kernel, packs[kernel.right], prefix, shares_weights)
        for prefix, kernel in _contractions(kernels)
        if kernel.right in packs and not as_lines(kernel)
    ]
    found += convolutions.knobs(kernels, shares_weights)
    if any(isinstance(kernel, Map) for kernel in kernels):
        found += map_knobs()
    return found


def print_kernels(kernels: Sequence[Kernel], choices: Choices) -> Printed:
    plans: dict[Tensor, Plan] = {}
    for prefix, contraction in _contractions(kernels):
        tensors = [contraction.target, *contraction.packed]
        plans |= dict.fromkeys(tensors, _plan_of(contraction, prefix, choices))
    convolved = convolutions.print_convolutions(kernels, choices)

    def print_one(position: int, kernel: Kernel) -> Printed:
        if kernel.target in convolved:
            return convolved[kernel.target]
        if isinstance(kernel, Map):
            return print_map(kernel, position, choices)
        plan = plans[kernel.target]
        if isinstance(kernel, Pack):
            return print_pack(kernel, position, plan.tile_vectors, plan.narrow)
        assert isinstance(kernel, Contraction)
        return (
            print_lines(position, plan)
            if isinstance(plan, LinePlan)
            else print_product(kernel, position, plan)
        )

    return joined([print_one(position, kernel) for position, kernel in enumerate(kernels)])


def _contractions(kernels: Sequence[Kernel]) -> list[tuple[str, Contraction]]:
    """Each with the prefix of its knobs, which stays the same however fusion orders the kernels."""
    found = sorted((k for k in kernels if type(k) is Contraction), key=lambda kernel: kernel.row.serial)
    return [(f"{product_kind(k)}{position}.", k) for position, k in enumerate(found)]


def _knobs_of(kernel: Contraction, prefix: str, shares_weights: bool = False) -> list[Knob]:
    lines = as_lines(kernel)
    return line_knobs(lines, prefix) if lines else contraction_knobs(kernel, prefix, shares_weights)


def _plan_of(kernel: Contraction, prefix: str, choices: Choices) -> Plan:
    # The knobs are those of the default fusion, in which this product may have had the other form.
    choices = {knob.name: knob.values[0] for knob in _knobs_of(kernel, prefix)} | choices
    lines = as_lines(kernel)
    return line_plan(lines, prefix, choices) if lines else plan_for(kernel, prefix, choices)
