"""Times hundreds of kernels for one region against each other.

Two copies of one kernel differ by several percent if their weights lie on other pages. So all kernels read
one ring of slots, which is large enough to be as cold as the model's weights. It holds random numbers, whose
order no packing needs to change.
"""

import dataclasses
import functools
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from autokernel.capture.model_file import ModelFile
from autokernel.core.profile import Hotspot
from autokernel.harness.compare import leaves
from autokernel.harness.copies import copies_needed, in_turn
from autokernel.harness.timing import interleave
from autokernel.runtime import Buffer, Call, Program, ProgramModule, memory
from autokernel.runtime.executable import Executable

PASSES = 5
_FEWEST_ROUNDS = 3
_TURN_MS = 4  # of eager calls, so that Python's share of a turn is small
_NEIGHBOURS = 4  # turns on each side, which show how fast the machine was just then
_POLISHES = 5
_EAGER = "eager"


def constants(program: Program) -> dict[str, Buffer]:
    """What its steps read of the weights, raw or prepared."""
    known = {*program.weights, *(name for step in program.prepare for name in step.writes)}  # type: ignore[union-attr]
    return {name: program.buffers[name] for step in program.steps for name in step.reads if name in known}  # type: ignore[union-attr]


@torch.no_grad()
def time_kernels(
    hotspot: Hotspot, programs: Sequence[Program], seconds: float
) -> tuple[float, list[list[float]]]:
    """Eager's milliseconds, and for each pass each kernel's speedup. That is 0 if its result is wrong."""
    file = ModelFile(hotspot.problem.path)
    reference, inputs = file.build(), file.inputs()
    state, expected = reference.state_dict(), list(leaves(reference(*inputs)).values())
    slots = copies_needed(sum(weight.nbytes for weight in state.values()), hotspot.problem.working_set_bytes)
    copies = min(slots, math.ceil(_TURN_MS / hotspot.eager_ms))
    slot_bytes = max(sum(map(memory.aligned_bytes, constants(program).values())) for program in programs)
    ring = memory.arena(slots * slot_bytes).view(torch.float32).uniform_(0, 0.05).view(slots, slot_bytes // 4)
    stretches = [ring[start : start + copies] for start in range(0, slots - copies + 1, copies)]

    eager = in_turn([file.build() for _ in range(copies)])
    sides: dict[str, Callable[[int], object]] = {_EAGER: lambda _: eager(*inputs)}
    for number, program in enumerate(programs):
        if all(map(_is_close, Executable(program)(inputs, [state[w] for w in program.weights]), expected)):
            sides[str(number)] = _on_ring(program, inputs, stretches)
    passes = [_time_pass(sides, len(stretches), seconds / PASSES) for _ in range(PASSES)]
    # One eager turn among hundreds is a noisy yardstick, so all passes share one.
    yardstick = statistics.median(relative[_EAGER] for _, relative in passes)
    speedups = [
        [round(yardstick / relative.get(str(number), math.inf), 3) for number in range(len(programs))]
        for _, relative in passes
    ]
    return yardstick * statistics.median(typical_ms for typical_ms, _ in passes) / copies, speedups


def _on_ring(
    program: Program, inputs: list[Any], stretches: Sequence[torch.Tensor]
) -> Callable[[int], object]:
    """One native call that runs the program once for each slot of a stretch."""
    held, copies = constants(program), range(len(stretches[0]))
    bare = dataclasses.replace(program, inputs=[*program.inputs, *held], weights=(), prepare=())
    candidate = type("ModelNew", (ProgramModule,), {"program": bare})

    def of(copy: int, names: Any) -> list[str]:
        return [f"{name}.{copy}" for name in names]

    calls = [Call(candidate, [*program.inputs, *of(n, held)], [], of(n, program.outputs)) for n in copies]
    names = [*program.inputs, *(name for n in copies for name in of(n, held))]
    executable = Executable(Program(names, calls[-1].outputs, calls))
    starts = [0, *itertools.accumulate(memory.aligned_bytes(buffer) // 4 for buffer in held.values())]
    arguments = [
        inputs
        + [
            slot[start:].as_strided(buffer.shape, memory.strides_of(buffer))
            for slot in stretch
            for start, buffer in zip(starts, held.values(), strict=False)
        ]
        for stretch in stretches
    ]
    executable(arguments[0], [])
    return lambda stretch: executable(arguments[stretch], [])


def _time_pass(
    sides: dict[str, Callable[[int], object]], stretches: int, seconds: float
) -> tuple[float, dict[str, float]]:
    """The typical turn's milliseconds, and each side's time as a multiple of that."""
    turns, deadline = itertools.cycle(range(stretches)), time.monotonic() + seconds
    names: list[str] = []
    places: list[int] = []
    times: list[float] = []
    while len(names) < _FEWEST_ROUNDS * len(sides) or time.monotonic() < deadline:
        order = dict(zip(random.sample(list(sides), len(sides)), turns, strict=False))
        calls = {name: functools.partial(sides[name], place) for name, place in order.items()}
        samples = interleave(calls, seconds=0, min_rounds=1, max_rounds=1)
        names += order
        places += order.values()
        times += (samples[name][0] for name in order)
    return statistics.median(times), own_effects(names, places, times)


def own_effects(names: Sequence[str], places: Sequence[int], times: Sequence[float]) -> dict[str, float]:
    """Each name's time over the typical one, less what its turns share with their places and neighbours."""
    logs = np.log(times)
    own, placed, drift = np.zeros((3, len(logs)))
    for _ in range(_POLISHES):
        own = _group_medians(logs - placed - drift, names)
        placed = _group_medians(logs - own - drift, places)
        windows = sliding_window_view(
            np.pad(logs - own - placed, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1
        )
        drift = np.median(np.delete(windows, _NEIGHBOURS, axis=1), axis=1)
    return dict(zip(names, np.exp(own - np.median(own)).tolist(), strict=True))


def _group_medians(values: np.ndarray, groups: Sequence[Hashable]) -> np.ndarray:
    members = defaultdict(list)
    for value, group in zip(values.tolist(), groups, strict=True):
        members[group].append(value)
    medians = {group: statistics.median(each) for group, each in members.items()}
    return np.array([medians[group] for group in groups])


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
