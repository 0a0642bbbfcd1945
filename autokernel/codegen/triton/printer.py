"""Each tile program as Triton kernels."""

from collections.abc import Sequence

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import Printed
from autokernel.codegen.gpu.printing import Language
from autokernel.codegen.kernels import Kernel
from autokernel.codegen.size import in_python
from autokernel.codegen.triton import attention, maps, matmul, tiling
from autokernel.codegen.triton.function import overlapping
from autokernel.core.knob import Choices, Knob, knob

_TRITON = Language(
    tiling.knobs,
    matmul.knobs,
    attention.knobs,
    maps.print_map,
    matmul.print_product,
    attention.print_attention,
    maps.print_together,
)
_OLDEST_TO_OVERLAP = 90


def knobs(kernels: Sequence[Kernel], target: Target) -> list[Knob]:
    can_overlap = target.is_nvidia and target.capability >= _OLDEST_TO_OVERLAP
    launches = knob("launches", "fusion", [*["overlapping"] * can_overlap, "in_turn"])
    return [*_TRITON.knobs(kernels, target), launches]


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: Target) -> Printed:
    with in_python():
        functions = _TRITON.functions(kernels, choices, target)
    if choices["launches"] == "overlapping":
        functions = list(map(overlapping, functions))
    texts = (text for each in functions for text in (*each.helpers, each.text))
    return Printed("\n\n\n".join(texts), [each.step for each in functions], {})
