"""Each tile program as CUDA kernels."""

from collections.abc import Sequence

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import Printed
from autokernel.codegen.cuda import attention, maps, matmul
from autokernel.codegen.cuda.function import Function
from autokernel.codegen.gpu.schedule import knob_prefixes
from autokernel.codegen.kernels import Attention, Kernel, Map, Product
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob

_OLDEST_FOR_TILES = 80  # which brought cp.async and mma.m16n8k16


def knobs(kernels: Sequence[Kernel], target: Target) -> list[Knob]:
    if not target.is_nvidia:
        raise UnsupportedError(f"CUDA does not compile for {target.name}")
    found = []
    for kernel, prefix in knob_prefixes(kernels).items():
        if target.capability < _OLDEST_FOR_TILES:
            raise UnsupportedError(f"the CUDA generator's products need sm_{_OLDEST_FOR_TILES} or later")
        if isinstance(kernel, Product):
            found += matmul.knobs(prefix, kernel, target)
        elif isinstance(kernel, Attention):
            found += attention.knobs(prefix, kernel, target)
    return found + maps.KNOBS


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: Target) -> Printed:
    prefixes = knob_prefixes(kernels)
    functions: list[Function] = []
    for kernel in kernels:
        prefix = prefixes.get(kernel, "")
        own = {name.removeprefix(prefix): value for name, value in choices.items() if name.startswith(prefix)}
        parts: Sequence[Function | Map]
        if isinstance(kernel, Product):
            parts = matmul.print_product(f"matmul{len(functions)}", kernel, own, target)
        elif isinstance(kernel, Attention):
            parts = attention.print_attention(f"attention{len(functions)}", kernel, own, target)
        else:
            assert isinstance(kernel, Map)
            parts = [kernel]
        for part in parts:
            name = f"map{len(functions)}"
            functions.append(maps.print_map(name, part, choices, target) if isinstance(part, Map) else part)
    return Printed("\n\n".join(each.text for each in functions), [each.step for each in functions], {})
