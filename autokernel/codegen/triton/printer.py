"""Each tile program as Triton kernels."""

from collections.abc import Sequence

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import Printed
from autokernel.codegen.gpu.printing import Language
from autokernel.codegen.kernels import Kernel
from autokernel.codegen.triton import attention, maps, matmul, tiling
from autokernel.core.knob import Choices

_TRITON = Language(
    tiling.knobs,
    matmul.knobs,
    attention.knobs,
    maps.print_map,
    matmul.print_product,
    attention.print_attention,
)
knobs = _TRITON.knobs


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: Target) -> Printed:
    functions = _TRITON.functions(kernels, choices, target)
    return Printed("\n\n\n".join(each.text for each in functions), [each.step for each in functions], {})
