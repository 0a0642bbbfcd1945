"""A problem's reference, and what it gives in each case. No candidate code runs in this process."""

import copy
import time
import zlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

from autokernel.capture.model_file import ModelFile, user_code
from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem, StoredTensor
from autokernel.harness import draws
from autokernel.harness.cases import EXAMPLE, Axes, Case, plan
from autokernel.harness.compare import Expectation, compare, leaves, same_bits
from autokernel.harness.draws import Example
from autokernel.harness.memory import shares_memory, tensors_in
from autokernel.harness.precision import Float64Mode, widened

_TRIALS_BUDGET_BYTES = 768 << 20
_NUDGE_ROUNDINGS = 8
# One nudged run is evidence enough where an output has many rows.
_LARGE_OUTPUT_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Trial:
    """A case with its inputs drawn and its answer known."""

    title: str
    inputs: list[Any]
    expectation: Expectation
    seconds: float
    changes_inputs: bool
    returns_views: bool
    has_nan: bool

    @property
    def nbytes(self) -> int:
        return self.expectation.nbytes + sum(tensor.nbytes for tensor in tensors_in(self.inputs))


class Reference:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._file = ModelFile(problem.path)
        self._model = self._file.build().cpu()
        self._exact_model = self._file.build().cpu().double()
        self.states = self._both_states()
        self._loaded: bool | None = None
        self._examples = self._example_inputs()
        shapes = {i: tuple(x.tensor.shape) for i, x in enumerate(self._examples) if isinstance(x, Example)}
        self._axes = Axes(shapes, self._file.dynamic_dims)
        self.cases = plan(self._axes)
        self._trials: dict[Case, Trial | None] = {}

        inputs = tree_map(lambda x: x.tensor if isinstance(x, Example) else x, self._examples)
        self._load(new_weights=False)
        self.example = self._solve(EXAMPLE.title, inputs)
        first, second = (self._file.run(self._model, copy.deepcopy(inputs)) for _ in range(2))
        if fault := compare(second, first, first):
            raise SetupError(
                f"{problem.path}: two calls of Model on the same inputs disagree ({fault}). "
                "A reference must not draw random numbers or keep state between calls."
            )

    @property
    def nbytes(self) -> int:
        weights = sum(tensor.nbytes for tensor in tensors_in(self.states[False]))
        # Two states, the model, and its copy at twice the size.
        return 5 * weights + sum(trial.nbytes for trial in (self.example, *self._trials.values()) if trial)

    def trial(self, case: Case) -> Trial | None:
        """None if the case lies outside what the reference is defined for."""
        if case in self._trials:
            return self._trials[case]
        self._load(case.new_weights)
        trial = self._attempt(case)
        if trial is None and (stress := case.distribution):
            positive = replace(
                case, title=f"{case.title}, made positive", distribution=lambda *a: stress(*a).abs()
            )
            trial = self._attempt(positive)
        if (
            trial is None
            or sum(t.nbytes for t in (trial, *self._trials.values()) if t) <= _TRIALS_BUDGET_BYTES
        ):
            self._trials[case] = trial
        return trial

    def _attempt(self, case: Case) -> Trial | None:
        title, inputs = self._draw(case)
        try:
            if case.layout_shift is None:
                trial = self._solve(title, inputs)
            else:
                # Some ATen kernels assume strides without checking, so the usual layout gives the answer.
                _, usual = self._draw(replace(case, layout_shift=None))
                trial = replace(self._solve(title, usual), inputs=inputs)
                if trial.expectation.mismatch(leaves(self._file.run(self._model, copy.deepcopy(inputs)))):
                    return None
        except SetupError:
            return None
        return None if trial.has_nan and not self.example.has_nan else trial

    def _draw(self, case: Case) -> tuple[str, list[Any]]:
        random = torch.Generator().manual_seed(zlib.crc32(case.title.encode()))
        layouts = list(draws.LAYOUTS.items())
        inputs, notes = [], []

        def draw(x: Any) -> Any:
            return x.draw(x.tensor.shape, case.distribution, random) if isinstance(x, Example) else x

        for index, example in enumerate(self._examples):
            if not isinstance(example, Example):
                inputs.append(tree_map(draw, example))
                continue
            values = example.draw(self._axes.shape(index, case.sizes), case.distribution, random)
            note = str(list(values.shape))
            if case.layout_shift is not None:
                name, layout = layouts[(index + case.layout_shift) % len(layouts)]
                values = layout(values)
                note += f" {name}, strides {list(values.stride())}"
            inputs.append(values)
            notes.append(note)
        return f"{case.title} (inputs: {'; '.join(notes)})", inputs

    def _solve(self, title: str, inputs: list[Any]) -> Trial:
        given = copy.deepcopy(inputs)
        start = time.perf_counter()
        eager = self._file.run(self._model, given)
        seconds = time.perf_counter() - start
        outputs = tensors_in(eager)
        exact = self._run_exactly(inputs)
        random = torch.Generator().manual_seed(0)
        large = sum(output.numel() for output in outputs) > _LARGE_OUTPUT_ELEMENTS
        nudged = [self._run_exactly(self._nudged(inputs, random)) for _ in range(1 if large else 3)]
        return Trial(
            title,
            inputs,
            Expectation(eager, exact, nudged),
            seconds,
            changes_inputs=not all(map(same_bits, tensors_in(given), tensors_in(inputs))),
            returns_views=shares_memory(outputs, tensors_in([given, self._model.state_dict()])),
            has_nan=any(output.isnan().any() for output in tensors_in(exact)),
        )

    def _run_exactly(self, inputs: list[Any]) -> Any:
        inputs = tree_map(widened, copy.deepcopy(inputs))
        with user_code(self._file.path, "running Model in float64"), torch.no_grad(), Float64Mode():
            return self._exact_model(*inputs)

    def _nudged(self, inputs: list[Any], random: torch.Generator) -> list[Any]:
        def nudge(value: Any, example: Any) -> Any:
            if not isinstance(example, Example) or example.is_mask or not value.is_floating_point():
                return value
            rounding = min(torch.finfo(value.dtype).eps, torch.finfo(torch.float32).eps)
            offsets = torch.rand(value.shape, generator=random, dtype=torch.float64) * 2 - 1
            return value.double() * (1 + offsets * _NUDGE_ROUNDINGS * rounding)

        return tree_map(nudge, inputs, self._examples)

    def _load(self, new_weights: bool) -> None:
        if self._loaded != new_weights:
            self._model.load_state_dict(self.states[new_weights])
            self._exact_model.load_state_dict(self.states[new_weights])
            self._loaded = new_weights

    def _both_states(self) -> dict[bool, dict[str, Any]]:
        """The problem's own weights, and re-drawn ones. Both pass through the model, so that ties hold."""
        stored = {name: self._read(entry) for name, entry in (self._problem.state or {}).items()}
        if stored:
            with user_code(self._file.path, "loading the stored weights"):
                self._model.load_state_dict({name: entry.tensor for name, entry in stored.items()})
        original = copy.deepcopy(self._model.state_dict())
        random = torch.Generator().manual_seed(0)
        for name, weight in self._model.state_dict().items():
            if isinstance(weight, torch.Tensor):
                other = (stored.get(name) or _unlabelled(original[name])).as_other_weight(random)
                weight.copy_(other)
        return {False: original, True: copy.deepcopy(self._model.state_dict())}

    def _example_inputs(self) -> list[Any]:
        if self._problem.inputs is not None:
            return [self._read(entry) for entry in self._problem.inputs]
        return tree_map(lambda x: _unlabelled(x) if isinstance(x, torch.Tensor) else x, self._file.inputs())

    def _read(self, stored: StoredTensor) -> Example:
        path = self._problem.folder / stored.file
        with user_code(path, "reading a stored tensor"):
            values = load_file(path)["tensor"].reshape(stored.spec.shape)
        return Example(draws.with_strides(values, stored.spec.strides), stored.valid_range, stored.is_mask)


def _unlabelled(tensor: torch.Tensor) -> Example:
    tensor = tensor.detach().cpu()
    return Example(tensor, is_mask=draws.looks_like_mask(tensor))
