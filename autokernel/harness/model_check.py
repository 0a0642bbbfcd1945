"""Holds a whole model to its eager and fp64 outputs, on fresh draws of its inputs."""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from autokernel.capture.model_file import ModelFile, seed_everything
from autokernel.core.errors import SetupError
from autokernel.harness import generation
from autokernel.harness.compare import Expectation, leaves
from autokernel.harness.twins import PieceByPiece, has_room_for_fp64, in_fp64, twin_of, without_patch
from autokernel.runtime.fingerprint import call_signature

__all__ = ["ModelCheck", "draw_inputs", "without_patch"]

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
    logits: torch.Tensor | None  # of each step, if a generation was watched


class _Generation(NamedTuple):
    """What eager generated on one draw."""

    logits: torch.Tensor
    expectation: Expectation
    tokens: dict[str, torch.Tensor]
    place: generation.Place | None
    tie_gap: float


class ModelCheck:
    """Learns from copies of `model`, which has not run yet, and keeps their outputs in the host's memory."""

    def __init__(self, file: ModelFile, model: torch.nn.Module) -> None:
        self.draws = draw_inputs(file)
        self.notes: list[str] = []  # what the latest `fault` saw and did not reject
        self._file, self._model = file, model
        self._first_buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}
        self._step: str | None = None
        self._generations: list[_Generation] = []
        roomy = has_room_for_fp64(model)
        twin = twin_of(model, file, shares_weights=not roomy)
        with generation.finished_modules(twin) as finished:
            eager = list(self._runs(twin))
        self._step = generation.step_module(finished, eager[0].outcome.result)
        if self._step:
            self._original = twin_of(model, file, shares_weights=True)
            twin = twin_of(model, file, shares_weights=not roomy)
            eager = list(self._runs(twin, twin))
        del twin
        for exact in (self._exact_runs(eager, piecewise) for piecewise in (not roomy, True)):
            with contextlib.suppress(SetupError):  # the model may fix a dtype of its own
                self._learn(eager, exact)
                break
        else:
            self._learn(eager, iter(eager))  # eager alone is the stricter reference
        gc.collect()

    def fault(self, call: Callable[..., Any]) -> str | None:
        """Why `call`, which runs the model, differs from the original, or None."""
        self.notes = []
        try:
            # All calls come before any comparison, to catch one that overwrites an earlier result.
            runs = self._candidate_runs(call)
            return self._generation_fault(call, runs) if self._generations else self._first_fault(runs)
        except SetupError as error:
            return str(error)

    def _learn(self, eager: Sequence[_Run], exact: Iterator[_Run]) -> None:
        self._expectations, self._generations = [], []
        for plain, wide in zip(eager, exact, strict=True):
            self._expectations.append(Expectation(plain.outcome, wide.outcome))
            if plain.logits is None:
                continue
            logits, result = plain.logits, plain.outcome.result
            truth = wide.logits if wide.logits is not None and wide.logits.shape == logits.shape else logits
            error = (logits - truth).abs().nan_to_num(posinf=0).max().item()
            tokens = {name: each.cpu() for name, each in generation.tokens_in(result).items()}
            place = generation.place_of_tokens(result, logits.cpu())
            self._generations.append(
                _Generation(logits.cpu(), Expectation(logits, truth), tokens, place, _TIE_IN_ERRORS * error)
            )

    def _exact_runs(self, eager: Sequence[_Run], piecewise: bool) -> Iterator[_Run]:
        piecewise |= bool(self._step)  # only there does a sampler draw what eager drew
        twin = twin_of(self._model, self._file, shares_weights=piecewise)
        steers = [None if run.logits is None else generation.taught_by(run.logits) for run in eager]
        yield from self._runs(PieceByPiece(twin) if piecewise else twin.double(), twin, steers, in_fp64)

    def _first_fault(self, runs: Sequence[_Run]) -> str | None:
        return next(filter(None, map(self._outcome_fault, range(len(runs)), runs)), None)

    def _outcome_fault(self, draw: int, run: _Run) -> str | None:
        fault = self._expectations[draw].mismatch(leaves(run.outcome))
        return fault and f"on draw {draw} of get_inputs(): {fault.removeprefix('output.')}"

    def _generation_fault(self, call: Callable[..., Any], free: Sequence[_Run]) -> str | None:
        """Tokens say too little when they agree, and too much after they have parted at a near-tie."""
        forced = self._candidate_runs(call, [generation.taught_by(each.logits) for each in self._generations])
        visible = all(run.logits is not None for run in forced)
        if visible:
            for draw, (eager, run) in enumerate(zip(self._generations, forced, strict=True)):
                if fault := eager.expectation.mismatch(leaves(run.logits)):
                    fault = fault.removeprefix("output ")
                    return f"on draw {draw} of get_inputs(): the teacher-forced logits, step first: {fault}"
            if fault := self._first_fault(forced):
                return fault
            steps = sum(len(each.logits) for each in self._generations)
            self.notes.append(f"teacher-forced logits agree at all {steps} steps")
        else:
            self.notes.append(
                "the generation is one graph that hides its logits, so its tokens were compared"
            )
        if self._first_fault(free) is None:
            return None
        # The same tokens must come from logits that were seen to be right.
        explained = self._candidate_runs(call, []) if visible else self._yielding_runs(free)
        for draw, (run, explanation) in enumerate(zip(free, explained, strict=True)):
            if fault := self._outcome_fault(draw, run):
                difference = generation.first_difference(run.outcome.result, self._generations[draw].tokens)
                unexplained = Expectation(*[explanation.outcome] * 2).mismatch(leaves(run.outcome))
                if not difference or unexplained:
                    return fault
                self.notes.append(f"on draw {draw}, {difference}: a near-tie that rounding decides")
        return None

    def _yielding_runs(self, free: Sequence[_Run]) -> list[_Run]:
        """Eager, led along the tokens of `free` for as long as they are near-ties."""
        steers = []
        for eager, run in zip(self._generations, free, strict=True):
            tokens = eager.place.read(run.outcome.result) if eager.place else None
            steers.append(None if tokens is None else generation.yielding_to(tokens, eager.tie_gap))
        twin = twin_of(self._original, self._file, shares_weights=True)
        return list(self._runs(twin, twin, steers))

    def _candidate_runs(
        self, call: Callable[..., Any], steers: Sequence[generation.Steer] | None = None
    ) -> list[_Run]:
        # Undoes what earlier calls wrote to buffers. Writing the others would repack them.
        for name, buffer in self._model.named_buffers():
            first = self._first_buffers.get(name, buffer)
            if first.shape == buffer.shape and not torch.equal(first.to(buffer.device), buffer):
                buffer.detach().copy_(first)
        return list(self._runs(call, None if steers is None else self._model, steers or ()))

    def _runs(
        self,
        call: Any,
        watched: torch.nn.Module | None = None,
        steers: Sequence[generation.Steer | None] = (),
        convert: Callable[[Any], Any] = lambda inputs: inputs,
    ) -> Iterator[_Run]:
        for seed, draw in enumerate(self.draws):
            inputs = convert(copy.deepcopy(draw))
            seed_everything(seed)
            tap: contextlib.AbstractContextManager[list[torch.Tensor]] = contextlib.nullcontext([])
            if watched is not None and self._step:
                tap = generation.tapped(watched.get_submodule(self._step), steers[seed] if steers else None)
            with tap as steps:
                result = self._file.run(call, inputs)
            yield _Run(SimpleNamespace(result=result, inputs=inputs), torch.stack(steps) if steps else None)
