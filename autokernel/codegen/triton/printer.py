"""Each tile program as Triton kernels."""

from collections.abc import Sequence

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import Printed
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.gpu.schedule import knob_prefixes
from autokernel.codegen.kernels import Attention, Kernel, Map, Product
from autokernel.codegen.triton import attention, maps, matmul, tiling
from autokernel.core.knob import Choices, Knob

_MAPS = "map."


def knobs(kernels: Sequence[Kernel], target: Target) -> list[Knob]:
    found = {prefix: _knobs_of(kernel, kernels, target) for kernel, prefix in knob_prefixes(kernels).items()}
    found[_MAPS] = tiling.knobs([part for part in _parts(kernels, {}, target) if isinstance(part, Map)])
    return [
        knob.model_copy(update={"name": prefix + knob.name}) for prefix in found for knob in found[prefix]
    ]


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: Target) -> Printed:
    parts = _parts(kernels, choices, target)
    if all(isinstance(part, Function) and part.is_library for part in parts):  # that would be the baseline
        parts = _parts(kernels, choices | {"matmul0.method": "dot"}, target)
    functions = [
        maps.print_map(f"map{position}", part, _own(choices, _MAPS), target)
        if isinstance(part, Map)
        else part
        for position, part in enumerate(parts)
    ]
    return Printed("\n\n\n".join(each.text for each in functions), [each.step for each in functions], {})


def _parts(kernels: Sequence[Kernel], choices: Choices, target: Target) -> list[Function | Map]:
    """The contractions as functions, among the Maps that they leave and that were there."""
    prefixes = knob_prefixes(kernels)
    parts: list[Function | Map] = []
    for kernel in kernels:
        if isinstance(kernel, Map):
            parts.append(kernel)
            continue
        # Another fusion than the default one may number its contractions differently.
        defaults = {knob.name: knob.values[0] for knob in _knobs_of(kernel, kernels, target)}
        name, own = prefixes[kernel].rstrip("."), defaults | _own(choices, prefixes[kernel])
        if isinstance(kernel, Product):
            parts += matmul.print_product(name, kernel, own, target)
        elif isinstance(kernel, Attention):
            parts += attention.print_attention(name, kernel, own, target)
    return parts


def _knobs_of(kernel: Kernel, kernels: Sequence[Kernel], target: Target) -> list[Knob]:
    if isinstance(kernel, Product):
        return matmul.knobs(kernel, target, is_alone=len(kernels) == 1)
    assert isinstance(kernel, Attention)
    return attention.knobs(kernel, target)


def _own(choices: Choices, prefix: str) -> Choices:
    return {name.removeprefix(prefix): value for name, value in choices.items() if name.startswith(prefix)}
