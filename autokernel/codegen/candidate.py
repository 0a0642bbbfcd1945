"""Wraps printed kernels in a candidate file."""

from dataclasses import dataclass

import jinja2

from autokernel.codegen.fusion import constant_tensors
from autokernel.codegen.index import contiguous_strides
from autokernel.codegen.kernels import Kernel, Lowered, Tensor
from autokernel.core.evaluation import Backend

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.codegen"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class PrintedStep:
    kernel: Kernel  # its target gets a buffer, and what it reads decides whether it is prepared
    declaration: str
    beside: tuple[Kernel, ...] = ()  # others that the step runs too, and that are not prepared


@dataclass(frozen=True)
class Printed:
    functions: str
    steps: list[PrintedStep]
    buffers: dict[str, str]  # those that the printer adds, or lays out in its own way


def buffer_text(tensor: Tensor, per_thread: bool = False) -> str:
    strides = "" if tensor.strides == contiguous_strides(tensor.shape) else f", strides={tensor.strides}"
    return f"Buffer({tensor.shape}, {tensor.dtype}{strides}{', per_thread=True' * per_thread})"


def render(lowered: Lowered, printed: Printed, backend: Backend) -> str:
    kernels = [kernel for step in printed.steps for kernel in (step.kernel, *step.beside)]
    constants = constant_tensors(kernels, lowered.outputs)
    tensors = [*lowered.inputs, *lowered.weights, *(kernel.target for kernel in kernels)]
    return _TEMPLATES.get_template(f"{backend}.py.j2").render(
        functions=printed.functions,
        inputs=[tensor.name for tensor in lowered.inputs],
        weights=[tensor.name for tensor in lowered.weights],
        outputs=[tensor.name for tensor in lowered.outputs],
        buffers={tensor.name: buffer_text(tensor) for tensor in tensors} | printed.buffers,
        prepare=[step.declaration for step in printed.steps if step.kernel.target in constants],
        steps=[step.declaration for step in printed.steps if step.kernel.target not in constants],
    )
