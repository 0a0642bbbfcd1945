"""Holds a whole model to its eager and fp64 outputs, on fresh draws of its inputs."""

import contextlib
import copy
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, repeat
from statistics import mode
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from autokernel.capture.model_file import ModelFile, seed_everything
from autokernel.capture.variation import Probe, Variation
from autokernel.core.errors import SetupError
from autokernel.harness import generation
from autokernel.harness.compare import leaves
from autokernel.harness.deep_rounding import ModelExpectation
from autokernel.harness.twins import PieceByPiece, has_room_for_fp64, in_fp64, twin_of
from autokernel.runtime.fingerprint import call_signature

_DRAWS = 4
_SEEDS = 32
# Two runs that are each as far from fp64 as eager is can differ by this many such errors on a pair of logits.
_TIE_IN_ERRORS = 4


def draw_inputs(file: ModelFile) -> list[list[Any]]:
    """The inputs that capture saw, then fresh ones of the same shapes."""
    draws = [copy.deepcopy(file.inputs(0))]
    for seed in range(1, _SEEDS):
        inputs = file.inputs(seed)
        if call_signature(inputs, {}) == call_signature(draws[0], {}):
            draws.append(copy.deepcopy(inputs))
        if len(draws) == _DRAWS:
            break
    return draws


class _Run(NamedTuple):
    outcome: SimpleNamespace  # the call's result, and its inputs afterwards
    steps: list[generation.Step]


class _Answer:
    """What the original gives on one draw."""

    def __init__(self, eager: _Run, exact: _Run) -> None:
        self.outcome = ModelExpectation(eager.outcome, exact.outcome)
        self.steps = len(eager.steps)
        self.errors = 0.0, 0.0  # of the latest run that passed, and of eager
        if eager.steps:
            self._logits = _logits(eager)
            self._exact = _logits(exact) if len(exact.steps) == self.steps else self._logits
            self.tie_gap = (
                _TIE_IN_ERRORS * (self._logits - self._exact).abs().nan_to_num(posinf=0).max().item()
            )
            self.tokens = {name: x.cpu() for name, x in generation.tokens_in(eager.outcome.result).items()}
            self.place = generation.place_of_tokens(eager.outcome.result, self._logits)

    def fault(self, run: _Run) -> str | None:
        judge, judged = self.outcome, leaves(run.outcome)
        if run.steps and self.steps:
            hidden = max(0, self.steps - len(run.steps))
            logits = self._logits.clone()
            if logits[hidden:].shape != _logits(run).shape:
                return f"it took {len(run.steps)} steps, and the original {self.steps}, or of another shape"
            logits[hidden:] = _logits(run)
            judge, judged = ModelExpectation(self._logits, self._exact), leaves(logits)
            if fault := judge.mismatch(judged):
                return f"the tensor of teacher-forced logits, by step, {fault.removeprefix('output ')}"
        if fault := self.outcome.mismatch(leaves(run.outcome)):
            return fault.removeprefix("output.")
        self.errors = judge.error(judged), judge.eager_error
        return None


class ModelCheck:
    """Learns from copies of `model`, which has not run yet, and keeps their outputs in the host's memory.

    With `varying`, the paths of the entry modules of a model whose shapes vary, it checks other shapes too.
    """

    def __init__(self, file: ModelFile, model: torch.nn.Module, varying: Collection[str] = ()) -> None:
        self.draws = draw_inputs(file)
        self.probes = list(map(Probe, self.draws))
        self.other_shapes: list[Probe] = []  # to race on
        if varying:
            variation = Variation(file, twin_of(model, file, shares_weights=True), varying)
            self.other_shapes = variation.for_race()
            others = {probe.title: probe for probe in (*variation.for_check(), *self.other_shapes)}
            self.probes += others.values()
        self.notes: list[str] = []  # what the latest `fault` saw and did not reject
        self.errors = 0.0, 0.0  # against fp64: of the worst element that it passed, and of eager's worst
        self._file, self._model = file, model
        self._first_buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}
        self._step: str | None = None
        self._roomy = has_room_for_fp64(model)
        twin = twin_of(model, file, shares_weights=not self._roomy)
        with generation.finished_modules(twin) as finished:
            runs = self._runs(twin)
            eager = list(islice(runs, len(self.draws)))
        self._step = generation.step_module(finished, eager[0].outcome.result, len(eager))
        eager += [] if self._step else runs
        del twin, runs
        if self._step:
            self._original = twin_of(model, file, shares_weights=True)
        self._answers = self._generated_answers() if self._step else self._answers_beside(eager, model)
        gc.collect()

    @property
    def race_draws(self) -> list[list[Any]]:
        return (
            [self.draws[0], *(probe.inputs for probe in self.other_shapes)]
            if self.other_shapes
            else self.draws
        )

    def fault(self, call: Callable[..., Any]) -> str | None:
        """Why `call`, which runs the model, differs from the original, or None."""
        self.notes = []
        try:
            # All calls come before any comparison, to catch one that overwrites an earlier result.
            runs = self._candidate_runs(call)
            return (
                self._generation_fault(call, runs) if self._step else self._first_fault(self._answers, runs)
            )
        except SetupError as error:
            return str(error)

    def _generation_fault(self, call: Callable[..., Any], unwatched: Sequence[_Run]) -> str | None:
        """Tokens say too little when they agree, and too much once they have parted at a near-tie."""
        watched = self._candidate_runs(call, watched=True)
        runs = [_Run(run.outcome, each.steps) for run, each in zip(unwatched, watched, strict=True)]
        answers = self._answers
        differences = [
            generation.first_difference(run.outcome.result, answer.tokens) if answer.steps else None
            for run, answer in zip(runs, answers, strict=True)
        ]
        fault = self._first_fault(answers, runs)
        if fault and any(differences):
            # The original follows the candidate's tokens, so that later logits can still be compared.
            missed = [
                max(0, answer.steps - len(run.steps)) for answer, run in zip(answers, runs, strict=True)
            ]
            faults = []
            for hidden in dict.fromkeys([mode(missed), 0, 1]) if runs[0].steps else [0]:
                answers = self._generated_answers(list(map(_steer, self._answers, runs, repeat(hidden))))
                faults.append(self._first_fault(answers, runs))
                if faults[-1] is None:
                    break
            fault = faults[-1] and faults[0]
        if fault is None:
            seen, steps = sum(len(run.steps) for run in runs), sum(answer.steps for answer in answers)
            self.notes = [
                f"teacher-forced logits agree at all {steps} steps"
                if seen == steps
                else f"teacher-forced logits agree at {seen} of {steps} steps; a graph hides those of the "
                "others, whose tokens were compared",
                *(
                    f"on draw {draw}, {difference}: a near-tie, which rounding decides"
                    for draw, difference in enumerate(differences)
                    if difference
                ),
            ]
        return fault

    def _generated_answers(self, steers: Sequence[generation.Steer] = ()) -> list[_Answer]:
        twin = twin_of(self._original, self._file, shares_weights=True)
        return self._answers_beside(list(self._runs(twin, twin, steers)), self._original)

    def _answers_beside(self, eager: Sequence[_Run], model: torch.nn.Module) -> list[_Answer]:
        steers = [generation.following([step.used for step in run.steps]) for run in eager]
        # Only piece by piece does a sampler draw what eager drew.
        for piecewise in (False, True) if self._roomy and not self._step else (True,):
            twin = twin_of(model, self._file, shares_weights=piecewise)
            exact = self._runs(PieceByPiece(twin) if piecewise else twin.double(), twin, steers, in_fp64)
            with contextlib.suppress(SetupError):  # the model may fix a dtype of its own
                return list(map(_Answer, eager, exact))
        return list(map(_Answer, eager, eager))  # eager alone is the stricter reference

    def _candidate_runs(self, call: Callable[..., Any], watched: bool = False) -> list[_Run]:
        # Undoes what earlier calls wrote to buffers. Writing the others would repack them.
        for name, buffer in self._model.named_buffers():
            first = self._first_buffers.get(name, buffer)
            if first.shape == buffer.shape and not torch.equal(first.to(buffer.device), buffer):
                buffer.detach().copy_(first)
        return list(self._runs(call, self._model if watched else None))

    def _runs(
        self,
        call: Any,
        watched: torch.nn.Module | None = None,
        steers: Sequence[generation.Steer] = (),
        convert: Callable[[Any], Any] = lambda inputs: inputs,
    ) -> Iterator[_Run]:
        for seed, probe in enumerate(self.probes):
            inputs = convert(copy.deepcopy(probe.inputs))
            seed_everything(seed)
            tap: contextlib.AbstractContextManager[list[generation.Step]] = contextlib.nullcontext([])
            if watched is not None and self._step:
                tap = generation.tapped(watched.get_submodule(self._step), steers[seed] if steers else None)
            with tap as steps, probe.applied():
                result = self._file.run(call, inputs)
            yield _Run(SimpleNamespace(result=result, inputs=inputs), steps)

    def _first_fault(self, answers: Sequence[_Answer], runs: Sequence[_Run]) -> str | None:
        for draw, (answer, run) in enumerate(zip(answers, runs, strict=True)):
            if fault := answer.fault(run):
                is_drawn = draw < len(self.draws)
                return (
                    f"on {f'draw {draw} of get_inputs()' if is_drawn else self.probes[draw].title}: {fault}"
                )
        self.errors = max(each.errors[0] for each in answers), max(each.errors[1] for each in answers)
        return None


def _logits(run: _Run) -> torch.Tensor:
    return torch.stack([step.computed for step in run.steps])


def _steer(answer: _Answer, run: _Run, hidden: int) -> generation.Steer:
    teacher = [step.computed for step in run.steps]
    if not (answer.steps and answer.place):
        return generation.following(teacher, hidden)
    return generation.following(teacher, hidden, answer.place.read(run.outcome.result), answer.tie_gap)
