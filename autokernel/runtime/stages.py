"""Groups linked steps into stages: each run of kernel steps becomes one native call."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from . import memory, native
from .link import LinkedStep, NativeStep
from .program import Buffer, Library

Values = dict[str, Any]
Runner = Callable[[Values], None]


class PythonStage:
    def __init__(self, step: Library) -> None:
        self.function, self.reads, self.writes = step.function, step.reads, step.writes

    def bind(self, constants: Values) -> Runner:
        return self._run

    def _run(self, values: Values) -> None:
        results = self.function(*[values[name] for name in self.reads])
        if self.writes:
            values.update(
                zip(self.writes, results if isinstance(results, list | tuple) else [results], strict=True)
            )


class NativeStage:
    """Kernel steps under one thread team. A buffer that no later stage needs lives in scratch memory."""

    def __init__(
        self, steps: Sequence[NativeStep], defined: Collection[str], needed: Collection[str], long_lived: bool
    ) -> None:
        self._steps, self._long_lived = steps, long_lived
        self._layouts: dict[str, Buffer] = {}
        self._lifetimes: dict[str, range] = {}
        for position, step in enumerate(steps):
            for name, layout in _operands(step):
                self._layouts[name] = layout
                self._lifetimes[name] = range(self._lifetimes.get(name, [position])[0], position + 1)
        self.reads = [name for name in self._layouts if name in defined]
        self.writes = [name for name in self._layouts if name not in defined and name in needed]
        # Base 0 is the scratch memory.
        self._bases = {name: base for base, name in enumerate([*self.reads, *self.writes], start=1)}
        self._tables: dict[int, tuple[native.Table, int]] = {}
        native.load_team()

    def bind(self, constants: Values) -> Runner:
        """Resolves the addresses of weights once, so that a call pays only for its inputs and outputs."""
        held = {name: self._conform(name, constants[name]) for name in self.reads if name in constants}
        addresses = native.table([0, *(held[name].data_ptr() if name in held else 0 for name in self._bases)])
        return functools.partial(
            self._run, addresses, [name for name in self.reads if name not in held], held
        )

    def _run(self, addresses: native.Table, varying: list[str], _keep_alive: Values, values: Values) -> None:
        bases = type(addresses).from_buffer_copy(addresses)
        tensors = {name: self._conform(name, values[name]) for name in varying}
        tensors.update(zip(self.writes, self._allocate_results(), strict=True))
        for name, tensor in tensors.items():
            bases[self._bases[name]] = tensor.data_ptr()
        threads = native.team_size()
        if threads not in self._tables:
            self._tables[threads] = self._plan(threads)
        table, scratch_bytes = self._tables[threads]
        scratch = memory.borrow_scratch(scratch_bytes)
        bases[0] = scratch.data_ptr()
        native.launch(table, bases, threads)
        memory.return_scratch(scratch)
        values.update(tensors)

    def _conform(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}, but a C++ step runs on the CPU")
        return memory.conform(name, tensor, self._layouts[name])

    def _allocate_results(self) -> list[torch.Tensor]:
        layouts = [self._layouts[name] for name in self.writes]
        if not self._long_lived or not layouts:
            return [memory.allocate(layout) for layout in layouts]
        sizes = [memory.aligned_bytes(layout) for layout in layouts]
        return [
            piece.view(layout.dtype).as_strided(layout.shape, memory.strides_of(layout))
            for piece, layout in zip(memory.arena(sum(sizes)).split(sizes), layouts, strict=True)
        ]

    def _plan(self, threads: int) -> tuple[native.Table, int]:
        """The table that team.cpp walks, and the bytes of scratch that it needs."""
        sizes = {
            name: memory.aligned_bytes(layout) * (threads if layout.per_thread else 1)
            for name, layout in self._layouts.items()
            if name not in self._bases
        }
        offsets, scratch_bytes = memory.plan_offsets(sizes, self._lifetimes)
        entries: list[int] = []
        for step in self._steps:
            entries += [step.function, len(step.layouts), len(step.sizes)]
            for name, layout in _operands(step):
                if name in self._bases:
                    entries += [self._bases[name], 0, 0]
                else:
                    entries += [0, offsets[name], memory.aligned_bytes(layout) if layout.per_thread else 0]
            entries += step.sizes
        return native.table([*entries, 0]), scratch_bytes


Stage = PythonStage | NativeStage


def make_stages(
    steps: Sequence[LinkedStep], given: Collection[str], results: Collection[str], long_lived: bool = False
) -> list[Stage]:
    """Stages that compute `results` from `given`. `long_lived` results share one block of huge pages."""
    _check_order(steps, given, results)
    last_use = {name: position for position, step in enumerate(steps) for name in (*step.reads, *step.writes)}
    stages: list[Stage] = []
    defined = set(given)
    position = 0
    while position < len(steps):
        step = steps[position]
        if isinstance(step, Library):
            position += 1
            stages.append(PythonStage(step))
        else:
            run = _native_run(steps[position:])
            position += len(run)
            needed = {name for name, last in last_use.items() if last >= position}.union(results)
            stages.append(NativeStage(run, defined, needed, long_lived))
        defined.update(stages[-1].writes)
    return stages


def _operands(step: NativeStep) -> list[tuple[str, Buffer]]:
    return list(zip((*step.reads, *step.writes), step.layouts, strict=True))


def _native_run(steps: Sequence[LinkedStep]) -> list[NativeStep]:
    """The leading kernel steps, up to one that wants a buffer in another layout: that takes a copy."""
    run: list[NativeStep] = []
    seen: dict[str, object] = {}
    for step in steps:
        if isinstance(step, Library):
            break
        wanted = {
            name: (tuple(layout.shape), memory.placement(layout.shape, memory.strides_of(layout)))
            for name, layout in _operands(step)
        }
        if any(seen.get(name, layout) != layout for name, layout in wanted.items()):
            break
        seen |= wanted
        run.append(step)
    return run


def _check_order(steps: Sequence[LinkedStep], given: Collection[str], results: Collection[str]) -> None:
    defined = set(given)
    for step in steps:
        if early := [name for name in step.reads if name not in defined]:
            raise ValueError(f"a step reads {early[0]} before any step writes it")
        if fixed := [name for name in step.writes if name in given]:
            raise ValueError(f"a step writes {fixed[0]}, which is an input, a weight or prepared")
        defined.update(step.writes)
    if missing := [name for name in results if name not in defined]:
        raise ValueError(f"no step writes {missing[0]}")
