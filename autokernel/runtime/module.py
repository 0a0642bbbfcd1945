"""The `ModelNew` of a candidate that declares a program."""

import functools
from typing import Any, ClassVar

import torch

from .executable import Executable
from .memory import allocate
from .program import Program


class ProgramModule(torch.nn.Module):
    """Holds the program's weights as its state, and runs the program."""

    program: ClassVar[Program]

    def __init__(self, *_init_inputs: object) -> None:
        super().__init__()
        self._places: list[tuple[dict[str, Any], str]] = []
        for name in self.program.weights:
            if name not in self.program.buffers:
                raise ValueError(f"the program's buffers give no layout for the weight {name}")
            *path, leaf = name.split(".")
            owner: torch.nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = owner.get_submodule(part)
            owner.register_buffer(leaf, allocate(self.program.buffers[name]).zero_())
            self._places.append((owner._buffers, leaf))

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self.program)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "executable"}

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.executable(inputs, [buffers[leaf] for buffers, leaf in self._places])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    # A subclass with a forward of its own loses this mark, and is then called instead of inlined.
    forward.only_runs_the_program = True  # type: ignore[attr-defined]
