"""A region as its model runs it: many calls in a row, each with other weights and other inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autokernel.runtime import Call, Program
from autokernel.runtime.executable import Executable
from autokernel.runtime.sizes import named_axes

_MOST_COPIES = 64
_COPIES_WITHOUT_WEIGHTS = 8
_MOST_BYTES_PER_SIDE = 100 << 20
_MOST_INPUT_SETS = 8


def copies_needed(weight_bytes: int, working_set_bytes: int) -> int:
    """Enough sets of weights that each is as cold as in the model."""
    if not weight_bytes:
        return _COPIES_WITHOUT_WEIGHTS
    wanted = math.ceil(working_set_bytes / weight_bytes)
    return max(1, min(wanted, _MOST_COPIES, _MOST_BYTES_PER_SIDE // weight_bytes))


def sets_needed(input_bytes: int, copies: int, cache_bytes: int) -> int:
    """As many as stay warm in the cache, but no call has the inputs of the call before."""
    return min(copies, max(2, min(_MOST_INPUT_SETS, cache_bytes // max(1, input_bytes))))


def _inputs_of(call: int, calls: int, inputs: Sequence[Any], sets: int) -> Sequence[Any]:
    """`inputs` are `sets` sets in a row. The last call, whose results are returned, reads the last."""
    size = len(inputs) // sets
    start = (call - calls) % sets * size
    return inputs[start : start + size]


def in_turn(models: Sequence[Callable[..., Any]], sets: int = 1) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        for call, model in enumerate(models):
            outputs = model(*_inputs_of(call, len(models), inputs, sets))
        return outputs

    return run


def _varying_axes(candidate: type[torch.nn.Module]) -> dict[str, tuple[int, int]]:
    """For each size that its program names: the input and the axis that give it."""
    program = getattr(candidate, "program", None)
    if not isinstance(program, Program):
        return {}
    found = named_axes(program.inputs, program.buffers)
    return {size: (program.inputs.index(name), axis) for size, (name, axis) in found.items()}


def joined(
    candidate: type[torch.nn.Module],
    state: Mapping[str, torch.Tensor],
    copies: int,
    inputs: int,
    outputs: int,
    sets: int = 1,
) -> Callable[..., Any]:
    """One call per copy of a region's weights, linked as assembly links them: with no Python between."""
    weights = {f"w{i}.{n}": state[f"w{i}"].clone() for n in range(copies) for i in range(len(state))}
    names = [f"x{i}" for i in range(inputs * sets)]
    axes = _varying_axes(candidate)
    places = {f"size{n}": place for n, place in enumerate(axes.values())}
    calls = [
        Call(
            candidate,
            _inputs_of(n, copies, names, sets),
            [f"w{i}.{n}" for i in range(len(state))],
            [f"y{i}.{n}" for i in range(outputs)],
            dict(zip(axes, places, strict=True)),
        )
        for n in range(copies)
    ]
    executable = Executable(Program([*names, *places], calls[-1].outputs, calls, list(weights)))
    tensors = list(weights.values())

    def run(*given: Any) -> Any:
        results = executable([*given, *(given[at].shape[axis] for at, axis in places.values())], tensors)
        return results[0] if outputs == 1 else tuple(results)

    return run
