"""What a patch's graph files are made with."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .executable import Executable
from .miss import MissWarning
from .program import Program


class GraphProgram:
    """A program as a function of a Dynamo graph's `arguments`: its inputs and weights, mixed."""

    def __init__(
        self,
        program: Program,
        arguments: Sequence[str],
        written: Sequence[str],
        results: Sequence[str | None],
    ) -> None:
        self._executable = Executable(program)
        self._inputs, self._weights, self._written = (
            [arguments.index(name) for name in names] for names in (program.inputs, program.weights, written)
        )
        self._results = [None if name is None else program.outputs.index(name) for name in results]

    def writes_to_shared_memory(self, values: Sequence[torch.Tensor]) -> bool:
        """The program writes to arguments last, so an alias of one would be read too early."""
        if not self._written:
            return False
        storages = [value.untyped_storage().data_ptr() for value in values]
        return any(storages[place] and storages.count(storages[place]) > 1 for place in self._written)

    def __call__(self, *values: torch.Tensor) -> tuple[Any, ...]:
        inputs, weights = (
            [values[place] for place in self._inputs],
            [values[place] for place in self._weights],
        )
        outputs = self._executable(inputs, weights)
        return tuple(None if place is None else outputs[place] for place in self._results)


def through_inductor(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which has no effects, compiled. Where Inductor cannot build, it runs as it is."""
    current = torch.compile(function, dynamic=False)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        nonlocal current
        try:
            return current(*args)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            warnings.warn(f"{function.__name__} runs without Inductor: {error}", MissWarning, stacklevel=2)
            current = function
            return function(*args)

    return run
