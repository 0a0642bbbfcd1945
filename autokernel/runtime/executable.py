"""Runs a program, and prepares its weights again whenever they change."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .gpu_steps import GpuStep
from .link import link
from .program import Library, Program
from .sharing import shared
from .sizes import named_axes
from .stages import PythonStage, Values, make_stages
from .watch import Watch


class Executable:
    """One program for any number of sets of weights, instances and threads."""

    def __init__(self, program: Program, shares_prepared: bool = False) -> None:
        linked = link(program)
        self.program, self._shares_prepared = program, shares_prepared
        functions = (step.function for step in (*linked.prepare, *linked.steps) if isinstance(step, Library))
        self.gpu_steps = [function for function in functions if isinstance(function, GpuStep)]
        self._sizes = named_axes(program.inputs, program.buffers)
        made = {name for step in linked.prepare for name in step.writes}
        used = {name for step in linked.steps for name in step.reads}.union(program.outputs)
        self._prepared_names = sorted(made & used)
        sources = {name for step in linked.prepare for name in step.reads}
        self._packed = [position for position, name in enumerate(program.weights) if name in sources]
        self._prepare = make_stages(linked.prepare, program.weights, self._prepared_names, long_lived=True)
        given = {*program.inputs, *program.weights, *self._prepared_names, *self._sizes}
        self.stages = make_stages(linked.steps, given, program.outputs)
        # A native stage finds its weights by their addresses, so a call need not touch those.
        in_python = (stage.reads for stage in self.stages if isinstance(stage, PythonStage))
        self.looked_up = set(program.outputs).union(*in_python)
        kept = ({*program.weights, *self._prepared_names} - self.looked_up).union(program.outputs)
        last_use = {name: stage for stage in self.stages for name in (*stage.reads, *stage.writes)}
        self._spent = [
            [name for name in {*stage.reads, *stage.writes} if last_use[name] is stage and name not in kept]
            for stage in self.stages
        ]
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self._lock = threading.Lock()

    @property
    def prepared_bytes(self) -> int:
        """What it holds beside the weights themselves."""
        return sum(self.prepared_memory.values())

    @property
    def prepared_memory(self) -> dict[int, int]:
        """Those bytes by address, since programs may share them."""
        own: dict[int, int] = {}
        for binding in self.bindings:
            weights = {binding.constants[name].untyped_storage().data_ptr() for name in self.program.weights}
            held = (tensor for name in self._prepared_names for tensor in _tensors(binding.constants[name]))
            own |= {t.data_ptr(): t.nbytes for t in held if t.untyped_storage().data_ptr() not in weights}
        return own

    @property
    def bindings(self) -> list["Binding"]:
        return list(self._bindings.values())

    def __call__(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[Any]:
        return self.run(self.bind(weights), inputs)

    def bind(self, weights: Sequence[torch.Tensor], on_gpu: bool = False) -> "Binding":
        """With `on_gpu`, the binding's watch samples the packed weights there. Its caller has to ask it."""
        key = tuple(map(id, weights))
        binding = self._bindings.get(key)
        if binding is None or not binding.watch.unchanged(weights):
            del binding  # so that old and new packed weights are not held together
            binding = self._bind(key, weights, on_gpu)
        return binding

    def unbind(self, weights: Sequence[torch.Tensor]) -> None:
        self._bindings.pop(tuple(map(id, weights)), None)

    def run(self, binding: "Binding", inputs: Sequence[torch.Tensor]) -> list[Any]:
        values = binding.looked_up.copy()
        values.update(zip(self.program.inputs, inputs, strict=True))
        for size, (name, axis) in self._sizes.items():
            values[size] = values[name].shape[axis]
        for run, spent in zip(binding.runners, self._spent, strict=True):
            run(values)
            for name in spent:
                del values[name]
        return [values[name] for name in self.program.outputs]

    def _bind(self, key: tuple[int, ...], weights: Sequence[torch.Tensor], on_gpu: bool) -> "Binding":
        with self._lock, torch.no_grad():
            if key in self._bindings and self._bindings[key].watch.unchanged(weights):
                return self._bindings[key]
            self._bindings.pop(key, None)
            watch = Watch(weights, [weights[position] for position in self._packed] if on_gpu else [])
            # Aliases keep the memory alive but not the parameters, whose end frees the binding.
            aliases = dict(zip(self.program.weights, (weight.detach() for weight in weights), strict=True))
            values = aliases.copy()
            for stage in self._prepare:
                stage.bind({})(values)
            if on_gpu:  # the next call may come on another stream
                torch.cuda.current_stream().synchronize()
            prepared = {name: values[name] for name in self._prepared_names}
            constants = (shared(prepared, weights) if self._shares_prepared else prepared) | aliases
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                if executable := owner():
                    executable._bindings.pop(key, None)

            endings = [weakref.ref(weight, forget) for weight in weights]
            binding = self._bindings[key] = Binding(self, constants, watch, endings)
            return binding


class Binding:
    """A program's hold on one set of weights. It ends when one of them changes or is freed."""

    def __init__(self, executable: Executable, constants: Values, watch: Watch, endings: list[Any]) -> None:
        self.constants, self.watch, self._endings = constants, watch, endings
        self.looked_up = {name: value for name, value in constants.items() if name in executable.looked_up}
        self.runners = [stage.bind(constants) for stage in executable.stages]


def _tensors(prepared: object) -> Iterator[torch.Tensor]:
    if isinstance(prepared, torch.Tensor):
        yield prepared
    elif isinstance(prepared, torch.nn.Module):  # a candidate that is no program has a copy of its weights
        yield from (*prepared.parameters(), *prepared.buffers())
