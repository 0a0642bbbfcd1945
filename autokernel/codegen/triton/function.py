"""One Triton kernel: its text, the numbering of its programs, and its launch."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.emitter import indented, pointer_names
from autokernel.codegen.expr import const
from autokernel.codegen.gpu.function import Function, has_tensor_cores, operands
from autokernel.codegen.gpu.splits import Partials
from autokernel.codegen.kernels import Kernel, reads
from autokernel.codegen.size import ceil_div, names_used
from autokernel.codegen.triton.values import INDENT, TileEmitter

_BARRIER_BYTES = 1024


class KernelWriter(TileEmitter):
    """Writes the function for `kernel`. If that is split, it stores `partials` and has no epilogue."""

    def __init__(self, name: str, kernel: Kernel, partials: Partials | None = None) -> None:
        if partials:
            kernel = replace(kernel, target=partials.tensor, body=const(0, "float"))
        self._name, self._kernel = name, kernel
        super().__init__(pointer_names([*reads(kernel), kernel.target]))

    def steps(self, count: int, splits: int) -> str:
        """The range of those among `count` steps that belong to the variable `split`."""
        if splits == 1:
            return f"range({count})"
        share = ceil_div(count, splits)
        end = f"(split + 1) * {share}"
        return f"range(split * {share}, {f'min({end}, {count})' if share * splits != count else end})"

    @property
    def body(self) -> str:
        return "\n".join(indented(self.scopes[0].lines, INDENT))

    def function(self, programs: int, **options: object) -> Function:
        body = self.body
        sizes = names_used(body)
        # Or Triton would compile it again for a size of 1, and for multiples of 16.
        decorator = f"@triton.jit(do_not_specialize={sizes})" if sizes else "@triton.jit"
        parameters = [*self.pointers.values(), *(f"{size}: tl.int64" for size in sizes)]
        text = f"{decorator}\ndef {self._name}({', '.join(parameters)}):\n{body}"
        options |= options_for(text)
        given = f", sizes={sizes}" if sizes else ""
        launch = f"Launch({self._name}, ({programs!r},), {operands(self._kernel)}{given}, options={options})"
        return Function(text, PrintedStep(self._kernel, launch))


def options_for(text: str) -> dict[str, object]:
    """Triton drops assertions outside its debug mode."""
    return {"debug": True, "sanitize_overflow": False} if "tl.device_assert" in text else {}


def overlapping(function: Function) -> Function:
    """The kernel may be launched while the one before it runs. It touches no memory until that has ended."""
    if function.is_library:
        return function
    decorator, head, body = function.text.split("\n", 2)
    waits = indented(["tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"], INDENT)
    launch = function.step.declaration.removesuffix("})") + ", 'launch_pdl': True})"
    text = "\n".join([decorator, head, *waits, body])
    return replace(function, text=text, step=replace(function.step, declaration=launch))


def digits(number: str, **counts: int) -> Mapping[str, str]:
    """The text of each digit of `number`, in a system with these bases. The last changes fastest."""
    texts = {}
    for position, (name, count) in enumerate(counts.items()):
        bases = list(counts.values())
        unit, higher = math.prod(bases[position + 1 :]), math.prod(bases[:position])
        texts[name] = (
            "0" if count == 1 else number + f" // {unit}" * (unit != 1) + f" % {count}" * (higher != 1)
        )
    return texts


def shared_room(target: Target) -> int:
    return target.shared_bytes_per_block - _BARRIER_BYTES


def dot_precision(dtype: torch.dtype) -> str:
    """The last argument of tl.dot, which would use TF32 unasked."""
    precision = "tf32" if has_tensor_cores(dtype) else "ieee"
    return f', input_precision="{precision}"' if dtype == torch.float32 else ""
