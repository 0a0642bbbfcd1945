"""Each tile program as CUDA kernels."""

from collections.abc import Sequence

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import Printed
from autokernel.codegen.cuda import attention, maps, matmul
from autokernel.codegen.gpu.printing import Language
from autokernel.codegen.kernels import Kernel, Map
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob

_OLDEST_FOR_TILES = 80  # which brought cp.async and mma.m16n8k16
_HEADERS = {"attention": "ak::attention", "matmul": "ak::matmul", "team": "Team<"}
_CUDA = Language(
    maps.knobs, matmul.knobs, attention.knobs, maps.print_map, matmul.print_product, attention.print_attention
)


def knobs(kernels: Sequence[Kernel], target: Target) -> list[Knob]:
    if not target.is_nvidia:
        raise UnsupportedError(f"CUDA does not compile for {target.name}")
    if target.capability < _OLDEST_FOR_TILES and not all(isinstance(kernel, Map) for kernel in kernels):
        raise UnsupportedError(f"the CUDA generator's products need sm_{_OLDEST_FOR_TILES} or later")
    return _CUDA.knobs(kernels, target)


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: Target) -> Printed:
    functions = _CUDA.functions(kernels, choices, target)
    code = "\n\n".join(each.text for each in functions if not each.is_library)
    includes = "".join(f'#include "ak/cuda/{name}.cuh"\n' for name, use in _HEADERS.items() if use in code)
    source = f'SOURCE = r"""\n{includes}using namespace ak;\n\n{code}\n"""'
    text = "\n\n\n".join([source, *(each.text for each in functions if each.is_library)])
    return Printed(text, [each.step for each in functions], {})
