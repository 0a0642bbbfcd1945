"""A problem's reference, and what it gives in each case. No candidate code runs in this process."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_map

from autokernel.capture.model_file import ModelFile, user_code
from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem
from autokernel.harness.calls import CallPlan, call, written_tensors
from autokernel.harness.cases import EXAMPLE, FRESH, NEW_WEIGHTS, Case, plan
from autokernel.harness.compare import Expectation, Leaves, same_bits
from autokernel.harness.conditioning import Conditioning
from autokernel.harness.draws import with_strides
from autokernel.harness.examples import Examples
from autokernel.harness.gpu_safety import AlignedAttention, may_assert
from autokernel.harness.memory import moved, shares_memory, tensors_in
from autokernel.harness.precision import (
    Float64Mode,
    tf32_operators,
    widened,
)
from autokernel.harness.timekeeper import Leader
from autokernel.harness.work import Ledger

_GPU_CACHE_PARTS = 24  # of the host's memory: several harnesses serve one GPU
_CPU = torch.device("cpu")
_KINKS = {"zeros", "constant"}  # where gradients are a matter of convention


def cache_budget_bytes(device: torch.device) -> int:
    return (768 << 20) if device.type == "cpu" else psutil.virtual_memory().total // _GPU_CACHE_PARTS


@dataclass(frozen=True)
class Trial:
    """A case with its inputs drawn and its answer known."""

    title: str
    inputs: list[Any]
    expectation: Expectation
    seconds: float
    returns_views: bool
    has_nan: bool


class Reference:
    """With `backward`, the answers hold gradients too."""

    def __init__(self, problem: Problem, device: str = "cpu", seed: int = 0, backward: bool = False) -> None:
        self.device = torch.device(device)
        self._file = ModelFile(problem.path)
        self._model = self._file.build().cpu()
        self._exact_model = self._file.build().to(self.device, torch.float64)
        self._examples = Examples(problem, self._file, seed)
        self.states = self._examples.states(self._model)
        self._model.to(self.device)
        self._loaded: bool | None = None
        self._scout: torch.nn.Module | None = None  # meets each case on the CPU, where a refusal does no harm
        self.axes = self._examples.axes
        self.cases = [
            case
            for case in plan(self.axes)
            if self._examples.suits(case) and not (backward and case.name in _KINKS)
        ]
        self._trials: dict[Case, Trial | None] = {}
        self._latest: tuple[Case | None, Trial | None] = None, None
        self.leader = Leader()
        self.best_speedup = 0.0  # among the candidates that a sanitizer has seen

        title, inputs = self._examples.draw(EXAMPLE)
        self._load(new_weights=False)
        with user_code(self._file.path, "calling the model on the inputs from get_inputs()"):
            effects = written_tensors(self._model, moved(inputs, self.device), ledger := Ledger())
        self.operations = ledger.operations
        parameters = [name for name, weight in self._model.named_parameters() if weight.requires_grad]
        self.call_plan = CallPlan(effects, tuple(parameters) if backward else None)
        dtypes = {x.dtype for x in tensors_in([inputs, self.states[False]]) if x.is_floating_point()}
        rounding = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        operators = [name for name, _, _ in self.operations]
        self._conditioning = Conditioning(self._examples, self._run_exactly, operators, rounding)
        self.tf32 = sorted(tf32_operators(self.device) & set(operators)) if torch.float32 in dtypes else []
        self.caveats = [
            f"The baseline may use TF32 in {name}, so the candidate may too." for name in self.tf32
        ]
        self._scout = (
            self._on_the_cpu(inputs) if self.device.type != "cpu" and may_assert(operators) else None
        )
        self._has_fp64 = True
        try:
            self.example = self._solve(title, inputs)
        except SetupError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            self._has_fp64 = False
            self.example = self._solve(title, inputs)
            self.caveats.append(f"Eager's result stands in for the exact one: {error}")
        self._check_repeatable(inputs)
        if self.trial(NEW_WEIGHTS) is None and self.trial(FRESH) is not None:
            self.states[True], self._loaded = self.states[False], None
            del self._trials[NEW_WEIGHTS]
            self._latest = None, None
            self.caveats.append("The reference fails on re-drawn weights, so all cases use its own.")

    @property
    def nbytes(self) -> int:
        weights = sum(tensor.nbytes for tensor in tensors_in(self.states[False]))
        # Two states, the model, and its copy at twice the size.
        return 5 * weights + self._cached_bytes(self.example)

    def trial(self, case: Case, *, keep: bool = True) -> Trial | None:
        """None if the case lies outside what the reference is defined for."""
        if case.id == EXAMPLE.id:
            return self.example
        if case in self._trials:
            return self._trials[case]
        if self._latest[0] == case:
            return self._latest[1]
        self._load(case.new_weights)
        trial = self._attempt(case)
        if trial is None and (stress := case.distribution):
            title = f"{case.title}, made positive"
            trial = self._attempt(replace(case, title=title, distribution=lambda *a: stress(*a).abs()))
        if trial is None or (keep and self._cached_bytes(trial) <= cache_budget_bytes(self.device)):
            self._trials[case] = trial
        self._latest = case, trial
        return trial

    def contender(self) -> Callable[[], object]:
        """A call of the reference on the example, to be timed. It leaves the weights in any state."""
        self._load(new_weights=False)
        if self.call_plan.changes_weights:
            self._loaded = None
        return functools.partial(self._model, *moved(self.example.inputs, self.device))

    def _on_the_cpu(self, example: list[Any]) -> torch.nn.Module | None:
        """None if the reference needs its GPU."""
        model = self._file.build().cpu()
        model.load_state_dict(self.states[False])
        with contextlib.suppress(SetupError):
            self._run(model, moved(example, _CPU))
            return model
        return None

    def _check_repeatable(self, inputs: list[Any]) -> None:
        first, second = (self._run(self._model, moved(inputs, self.device)) for _ in range(2))
        if fault := Expectation(first, first, flat=True).mismatch(second):
            raise SetupError(
                f"{self._file.path}: two calls of Model on the same inputs disagree ({fault}). "
                "A reference must not draw random numbers or keep state outside its buffers."
            )
        self.is_exactly_repeatable = all(map(same_bits, tensors_in(first), tensors_in(second)))

    def _cached_bytes(self, another: Trial) -> int:
        trials = [trial for trial in (another, *self._trials.values()) if trial]
        answers = sum(each.nbytes for each in {trial.expectation for trial in trials})
        return answers + sum(tensor.nbytes for trial in trials for tensor in tensors_in(trial.inputs))

    def _attempt(self, case: Case) -> Trial | None:
        title, inputs = self._examples.draw(case)
        try:
            if self._scout is not None:
                self._run(self._scout, moved(inputs, _CPU))
            if case.layout_shift is None and not case.expanded:
                trial = self._solve(title, inputs)
            else:
                # Some ATen kernels assume strides without checking, so the usual layout gives the answer.
                twins = (t for c, t in self._trials.items() if t and _differ_in_layout_only(c, case))
                usual = next(twins, None) or self._solve(title, tree_map(_dense, inputs))
                trial = replace(usual, title=title, inputs=inputs)
                with AlignedAttention() if self.device.type != "cpu" else contextlib.nullcontext():
                    as_laid_out = self._run(self._model, moved(inputs, self.device))
                if trial.expectation.mismatch(as_laid_out):
                    return None
        except SetupError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            return None
        return None if trial.has_nan and not self.example.has_nan else trial

    def _solve(self, title: str, inputs: list[Any]) -> Trial:
        given = moved(inputs, self.device)
        start = time.perf_counter()
        eager = self._run(self._model, given)
        seconds = time.perf_counter() - start
        outputs = tensors_in(eager)
        exact, nudged, tipped = eager, [], []
        if self._has_fp64:
            exact, unused = self._run_exactly(inputs), moved(inputs, self.device)
            nudged, tipped = self._conditioning.nudged(unused, outputs), self._conditioning.tipped(unused)
            nudged += [self._run_exactly(inputs, Float64Mode(self.tf32))] if self.tf32 else []
        return Trial(
            title,
            inputs,
            Expectation(eager, exact, nudged, tipped=tipped, flat=True),
            seconds,
            returns_views=shares_memory(outputs, tensors_in([given, self._model.state_dict()])),
            has_nan=any(output.isnan().any() for output in tensors_in(exact)),
        )

    def _run(self, model: torch.nn.Module, inputs: list[Any], doing: str = "calling the model") -> Leaves:
        with (
            user_code(self._file.path, f"{doing} on the inputs from get_inputs()"),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),  # the odd cases are ours, not the user's
        ):
            return call(model, inputs, self.call_plan)

    def _run_exactly(self, inputs: list[Any], mode: Float64Mode | None = None) -> Leaves:
        inputs = tree_map(_widened, moved(inputs, self.device))
        with mode or Float64Mode():
            return self._run(self._exact_model, inputs, "running Model in float64")

    def _load(self, new_weights: bool) -> None:
        if self._loaded != new_weights:
            for model in (self._model, self._exact_model, self._scout):
                if model is not None:
                    model.load_state_dict(self.states[new_weights])
            self._loaded = new_weights


def _differ_in_layout_only(first: Case, second: Case) -> bool:
    return None not in (first.layout_shift, second.layout_shift) and first.sizes == second.sizes


def _widened(value: Any) -> Any:
    """With its strides, which a reference may rely on for a view."""
    wide = widened(value)
    return (
        with_strides(wide, value.stride())
        if torch.is_tensor(value) and wide.stride() != value.stride()
        else wide
    )


def _dense(value: Any) -> Any:
    return value.clone(memory_format=torch.contiguous_format) if torch.is_tensor(value) else value
