"""One kernel step: its C++ function, the types and buffers that it needs, and its line in the program."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from autokernel.codegen.candidate import Printed, PrintedStep, buffer_text
from autokernel.codegen.cpp.values import CppEmitter, block
from autokernel.codegen.emitter import pointer_names
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Kernel, Tensor
from autokernel.codegen.size import Size, names_used

_ELEMENT_TYPES = {torch.float32: "float", torch.int64: "int64_t", torch.int32: "int32_t", torch.bool: "bool"}


class Step:
    """With `scratch`, each thread gets that buffer of its own."""

    def __init__(
        self, name: str, sources: Sequence[Tensor], target: Tensor, scratch: Tensor | None = None
    ) -> None:
        self._name, self._sources = name, list(dict.fromkeys(sources))
        self._targets = [target, scratch] if scratch else [target]
        self.declarations: list[str] = []  # C++ that stands before the function
        self.buffers = {scratch.name: buffer_text(scratch, per_thread=True)} if scratch else {}
        self.emitter = CppEmitter(pointer_names([*self._sources, *self._targets]))
        for slot, (tensor, pointer) in enumerate(self.emitter.pointers.items()):
            element = f"{'' if tensor in self._targets else 'const '}{_ELEMENT_TYPES[tensor.dtype]}"
            self.emitter.emit(f"{element}* const {pointer} = step.buffer<{element}>({slot});")

    def add_buffer(self, tensor: Tensor) -> None:
        """For a tensor that no kernel has as its target, or that the step lays out in its own way."""
        self.buffers[tensor.name] = buffer_text(tensor)

    def define(
        self, name: str, variables: Mapping[Expr, str], body: Callable[[], str], tail: str = ""
    ) -> None:
        self.emitter.emit(f"const auto {name} = {self.emitter.scalar_function(variables, body, tail)};")

    def define_vector(
        self, name: str, variables: Mapping[Expr, str], body: Callable[[], str], tail: str = ""
    ) -> None:
        self.emitter.emit(f"const auto {name} = {self.emitter.vector_function(variables, body, tail)};")

    def ending_in(self, call: str, kernel: Kernel) -> Printed:
        lines = [*self.emitter.scopes[0].lines, call]
        sizes = names_used("\n".join(lines))
        lines[:0] = [f"const Index {size} = step.sizes[{slot}];" for slot, size in enumerate(sizes)]
        sources, targets = ([tensor.name for tensor in side] for side in (self._sources, self._targets))
        given = f", sizes={sizes}" if sizes else ""
        declaration = f"Kernel({self._name!r}, reads={sources}, writes={targets}{given})"
        functions = "\n\n".join([*self.declarations, block(f"AK_STEP({self._name})", lines)])
        return Printed(functions, [PrintedStep(kernel, declaration)], self.buffers)


def joined(parts: Sequence[Printed]) -> Printed:
    return Printed(
        "\n\n".join(part.functions for part in parts),
        [step for part in parts for step in part.steps],
        {name: text for part in parts for name, text in part.buffers.items()},
    )


def flat(name: str, floats: int) -> Tensor:
    return Tensor(name, (floats,), (1,))


def struct(name: str, members: Iterable[str]) -> str:
    return block(f"struct {name}", members) + ";"


def plan_struct(name: str, constants: Mapping[str, int], sharing: str, types: Iterable[str] = ()) -> str:
    """The `Plan` that a header's template takes. Sizes that vary are plain members: see `plan_argument`."""
    varying = _varying(constants)
    members = [*types, *(f"Index {each};" for each in varying)]
    members += [
        f"static constexpr Index {each} = {int(value)};"
        for each, value in constants.items()
        if each not in varying
    ]
    return struct(name, [*members, f"static constexpr Sharing sharing = {sharing};"])


def plan_argument(name: str, constants: Mapping[str, int]) -> list[str]:
    """The value of that struct, if it has members to fill."""
    varying = _varying(constants)
    return [f"{name}{{{', '.join(map(str, varying.values()))}}}"] if varying else []


def _varying(constants: Mapping[str, int]) -> dict[str, int]:
    return {name: value for name, value in constants.items() if isinstance(value, Size)}
