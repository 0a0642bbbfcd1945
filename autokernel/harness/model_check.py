"""Holds a whole model to its eager and fp64 outputs, on fresh draws of its inputs."""

import copy
import gc
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autokernel.capture.model_file import ModelFile, seed_everything
from autokernel.core.errors import SetupError
from autokernel.harness.compare import Expectation, leaves
from autokernel.runtime.fingerprint import call_signature

_DRAWS = 4
_SEEDS = 32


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


def without_patch(model: torch.nn.Module) -> torch.nn.Module:
    """The original model, on the same weights and submodules."""
    if not hasattr(model.forward, "kernels"):
        return model
    original = copy.copy(model)
    forward = vars(original).pop("forward").original
    if getattr(forward, "__func__", None) is not type(model).forward:
        original.forward = forward
    return original


class ModelCheck:
    """Learns from copies of `model`, which has not run yet, and keeps only their outputs."""

    def __init__(self, file: ModelFile, model: torch.nn.Module) -> None:
        self.draws = draw_inputs(file)
        self._file = file
        self._model = model
        self._first_buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        eager = list(self._results(self._twin()))
        try:
            exact = list(self._results(self._twin().double(), _to_double))
        except SetupError:  # the model fixes a dtype of its own; eager alone is the stricter reference
            exact = eager
        gc.collect()
        self._expectations = [Expectation(*pair) for pair in zip(eager, exact, strict=True)]

    def fault(self, call: Callable[..., Any]) -> str | None:
        """Why `call`, which runs the model, differs from the original, or None."""
        self._rewind()
        try:
            # All calls come before any comparison, to catch one that overwrites an earlier result.
            results = list(self._results(call))
        except SetupError as error:
            return str(error)
        for draw, (expectation, result) in enumerate(zip(self._expectations, results, strict=True)):
            if fault := expectation.mismatch(leaves(result)):
                return f"on draw {draw} of get_inputs(): {fault.removeprefix('output.')}"
        return None

    def _rewind(self) -> None:
        """Undoes what earlier calls wrote to buffers. Writing the others would repack them."""
        for name, buffer in self._model.named_buffers():
            first = self._first_buffers.get(name, buffer)
            if first.shape == buffer.shape and not torch.equal(first, buffer):
                buffer.detach().copy_(first)

    def _twin(self) -> torch.nn.Module:
        try:
            twin = copy.deepcopy(self._model)
        except (TypeError, RuntimeError):  # it holds a lock, say, or weight_norm's computed weight
            twin = self._file.build()
            twin.load_state_dict(self._model.state_dict())
        return without_patch(twin)

    def _results(self, call: Any, convert: Callable[[Any], Any] = lambda inputs: inputs) -> Iterator[Any]:
        """Each call's outputs, and its inputs afterwards."""
        for seed, draw in enumerate(self.draws):
            inputs = convert(copy.deepcopy(draw))
            seed_everything(seed)
            yield SimpleNamespace(result=self._file.run(call, inputs), inputs=inputs)


def _to_double(inputs: list[Any]) -> list[Any]:
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
