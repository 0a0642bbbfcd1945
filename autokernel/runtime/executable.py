"""Runs a program, and prepares its weights again whenever they change."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from . import memory, native
from .link import link
from .program import Program
from .stages import Values, make_stages

_SAMPLES_PER_WEIGHT = 8
_epoch = 0


def refresh_weights() -> None:
    """Makes every program prepare its weights again at its next call."""
    global _epoch
    _epoch += 1


class Executable:
    """One program for any number of sets of weights, instances and threads."""

    def __init__(self, program: Program) -> None:
        linked = link(program)
        self.program = program
        made = {name for step in linked.prepare for name in step.writes}
        used = {name for step in linked.steps for name in step.reads}.union(program.outputs)
        self._prepared_names = sorted(made & used)
        self._prepare = make_stages(linked.prepare, program.weights, self._prepared_names, long_lived=True)
        self.stages = make_stages(
            linked.steps, {*program.inputs, *program.weights, *self._prepared_names}, program.outputs
        )
        last_use = {name: stage for stage in self.stages for name in (*stage.reads, *stage.writes)}
        self._spent = [
            [
                name
                for name in {*stage.reads, *stage.writes}
                if last_use[name] is stage and name not in program.outputs
            ]
            for stage in self.stages
        ]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._lock = threading.Lock()

    @property
    def prepared_bytes(self) -> int:
        values = [
            binding.constants[name] for binding in self._bindings.values() for name in self._prepared_names
        ]
        return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))

    def __call__(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[Any]:
        key = tuple(map(id, weights))
        binding = self._bindings.get(key)
        if binding is None or not binding.watch.unchanged(weights):
            del binding  # so that old and new packed weights are not held together
            binding = self._bind(key, weights)
        values = binding.constants.copy()
        values.update(zip(self.program.inputs, inputs, strict=True))
        for run, spent in zip(binding.runners, self._spent, strict=True):
            run(values)
            for name in spent:
                del values[name]
        return [values[name] for name in self.program.outputs]

    def _bind(self, key: tuple[int, ...], weights: Sequence[torch.Tensor]) -> "_Binding":
        with self._lock, torch.no_grad():
            if key in self._bindings and self._bindings[key].watch.unchanged(weights):
                return self._bindings[key]
            self._bindings.pop(key, None)
            watch = _Watch(weights)
            # Aliases keep the memory alive but not the parameters, whose end frees the binding.
            aliases = dict(zip(self.program.weights, (weight.detach() for weight in weights), strict=True))
            values = aliases.copy()
            for stage in self._prepare:
                stage.bind({})(values)
            constants = {name: values[name] for name in self._prepared_names} | aliases
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                if executable := owner():
                    executable._bindings.pop(key, None)

            endings = [weakref.ref(weight, forget) for weight in weights]
            binding = self._bindings[key] = _Binding(self, constants, watch, endings)
            return binding


class _Binding:
    def __init__(
        self, executable: Executable, constants: Values, watch: "_Watch", endings: list[Any]
    ) -> None:
        self.constants, self.watch, self._endings = constants, watch, endings
        self.runners = [stage.bind(constants) for stage in executable.stages]


class _Watch:
    """Notices changed weights. Samples catch writes that leave no version, as those through `.data`."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._versioned = [position for position, weight in enumerate(weights) if not weight.is_inference()]
        self._samples = native.table([number for weight in weights for number in _sample_spans(weight)])
        self._marks, self._checksum = self._read_marks(weights), self._read_samples()

    def unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        # Addresses first: the samples of a weight that has moved may lie in freed memory.
        return self._read_marks(weights) == self._marks and self._read_samples() == self._checksum

    def _read_marks(self, weights: Sequence[torch.Tensor]) -> tuple[int, list[int], list[int]]:
        addresses = [weight.data_ptr() for weight in weights]
        return _epoch, addresses, [weights[position]._version for position in self._versioned]

    def _read_samples(self) -> int:
        return native.checksum(self._samples) if self._samples else 0


def _sample_spans(weight: torch.Tensor) -> list[int]:
    """Address and length of a few places, spread by the golden ratio so that they share no row or column."""
    size = memory.span(weight.shape, weight.stride()) * weight.element_size()
    if not size or not weight.is_cpu:
        return []
    length = min(8, size)
    offsets = {
        int((sample * 0.618034 % 1) * (size // length)) * length for sample in range(_SAMPLES_PER_WEIGHT)
    }
    offsets.add(size - length)
    return [number for offset in sorted(offsets) for number in (weight.data_ptr() + offset, length)]
