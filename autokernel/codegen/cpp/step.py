"""One kernel step: its C++ function, and its declaration in the program."""

import re
from collections.abc import Callable, Sequence

import torch

from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.cpp.values import CppEmitter, Loop
from autokernel.codegen.emitter import indented, pointer_names
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Kernel, Tensor
from autokernel.codegen.rewrite import Lanes

_ELEMENT_TYPES = {torch.float32: "float", torch.int64: "int64_t", torch.int32: "int32_t", torch.bool: "bool"}


class Step:
    def __init__(self, name: str, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        self._name, self._sources, self._targets = name, list(dict.fromkeys(sources)), targets
        self.emitter = CppEmitter(pointer_names([*self._sources, *targets]))
        for slot, (tensor, pointer) in enumerate(self.emitter.pointers.items()):
            element = f"{'' if tensor in targets else 'const '}{_ELEMENT_TYPES[tensor.dtype]}"
            self.emitter.emit(f"{element}* const {pointer} = step.buffer<{element}>({slot});")

    def define(self, name: str, variables: dict[Expr, str], body: Callable[[], str], tail: str = "") -> None:
        """A lambda. If its `tail` of further parameters has lanes, the last variable runs along them."""
        head = f"[=]({', '.join(f'Index {each}' for each in variables.values())}{tail})"
        loop = Loop(Lanes(list(variables)[-1]), count="lanes") if "lanes" in tail else Loop()
        self.emitter.emit(f"const auto {name} = {self.emitter.function(head, variables, loop, body)};")

    def ending_in(self, call: str, kernel: Kernel) -> tuple[str, PrintedStep]:
        lines = [*self.emitter.scopes[0].lines, call]
        sizes = sorted(set(re.findall(r"\bn\d+\b", "\n".join(lines))))
        lines[:0] = [f"const Index {size} = step.sizes[{slot}];" for slot, size in enumerate(sizes)]
        sources, targets = ([tensor.name for tensor in side] for side in (self._sources, self._targets))
        given = f", sizes={sizes}" if sizes else ""
        declaration = f"Kernel({self._name!r}, reads={sources}, writes={targets}{given})"
        function = "\n".join([f"AK_STEP({self._name}) {{", *indented(lines, "  "), "}"])
        return function, PrintedStep(kernel, declaration)
