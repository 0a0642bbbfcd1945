"""The frame of a kernel: its parameters, the width of its offsets, and its launch."""

from collections.abc import Sequence
from typing import NamedTuple

from autokernel.codegen import index
from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.cuda.values import C_TYPES, CudaEmitter
from autokernel.codegen.emitter import indented, pointer_names
from autokernel.codegen.expr import walk
from autokernel.codegen.gpu.function import Function, operands
from autokernel.codegen.kernels import Kernel, Tensor, reads, varies_in_size
from autokernel.codegen.size import names_used, varies
from autokernel.runtime.memory import span

_NARROW_LIMIT = 2**30  # with room for the ends of tiles, which pass the ends of tensors


class Shape(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


def pointers_of(kernel: Kernel) -> dict[Tensor, str]:
    return pointer_names([*reads(kernel), kernel.target])


def index_type(kernel: Kernel) -> str:
    roots = [expr for expr, _ in kernel.nests] + list(getattr(kernel, "operands", ()))
    ends = [span(tensor.shape, tensor.strides) for tensor in pointers_of(kernel)]
    ends += [abs(end) for expr in walk(*roots) if expr.op in index.INDEX_OPS for end in index.bounds(expr)]
    return (
        "int"
        if max(ends) < _NARROW_LIMIT and not varies(*ends) and not varies_in_size(kernel)
        else "long long"
    )


def define(
    name: str, kernel: Kernel, emitter: CudaEmitter, shape: Shape, preamble: Sequence[str] = ()
) -> Function:
    """The function around what `emitter` has printed."""
    parameters = [
        f"{'const ' * (tensor is not kernel.target)}{C_TYPES[tensor.dtype]}* __restrict__ {pointer}"
        for tensor, pointer in emitter.pointers.items()
    ]
    body = [f"using Index = {index_type(kernel)};", *emitter.scopes[0].lines]
    varying = names_used("\n".join(body))
    parameters += [f"long long {size}" for size in varying]
    lines = [
        *preamble,
        f'extern "C" __global__ void __launch_bounds__({shape.threads})',
        f"{name}({', '.join(parameters)}) {{",
        *indented(body, "  "),
        "}",
    ]
    shared = f", shared_bytes={shape.shared_bytes}" if shape.shared_bytes else ""
    given = f", sizes={varying}" if varying else ""
    sizes = f"grid=({shape.blocks!r},), block=({shape.threads},)"
    launch = f"CudaLaunch({name!r}, {sizes}, {operands(kernel)}{given}{shared})"
    return Function("\n".join(lines), PrintedStep(kernel, launch))
