"""The tolerance for a deep 16-bit model, whose rounding adds up to what would be a fault in one kernel."""

from collections.abc import Iterator
from typing import Any

import torch

from autokernel.harness.compare import Expectation, Leaves, leaves

# The share of a row's length that eager's own error may have. Beyond it that error is no bound.
_DEEP = 1 / 1024, 1 / 8
_MULTIPLE = 3
_PIECE_ELEMENTS = 1 << 22


class ModelExpectation:
    """An Expectation, but a deeply rounded output may be off by a few times as much as eager's is.

    That holds both for each element and, far more tightly, for each row as a whole.
    """

    def __init__(self, eager: Any, exact: Any) -> None:
        self._expectation = Expectation(eager, exact)
        self._bounds: dict[str, tuple[float, float]] = {}
        self.eager_error = 0.0
        answers = self._expectation.answers
        for name, value in leaves(eager).items():
            if name in answers and value.is_floating_point() and value.numel():
                row, element = self._errors(name, value)
                self.eager_error = max(self.eager_error, element)
                if _DEEP[0] < row < _DEEP[1]:
                    eps = torch.finfo(value.dtype).eps
                    self._bounds[name] = eps + _MULTIPLE * row, 2 * eps + _MULTIPLE * element

    def mismatch(self, actual: Leaves) -> str | None:
        answers, actual = self._expectation.answers, dict(actual)
        for name, bounds in self._bounds.items():
            value, answer = actual.get(name), answers[name]
            if type(value) is torch.Tensor and (value.shape, value.dtype) == (answer.shape, answer.dtype):
                errors = self._errors(name, value)
                for what, error, bound in zip(("a row", "an element"), errors, bounds, strict=True):
                    if not error <= bound:
                        return f"{name} differs: {what} is off by {error:.2%}; rounding explains {bound:.2%}"
                actual[name] = answer.to(value.device)
        return self._expectation.mismatch(actual)

    def error(self, actual: Leaves) -> float:
        """Of the worst element of outputs that have passed."""
        floats = [name for name, answer in self._expectation.answers.items() if answer.is_floating_point()]
        return max([0.0, *(self._errors(name, actual[name])[1] for name in floats if actual[name].numel())])

    def _errors(self, name: str, value: torch.Tensor) -> tuple[float, float]:
        """Of the worst row and the worst element, against their own size plus the typical one."""
        typical, worst = self._expectation.scale(name), []
        for got, wanted in _pieces(value, self._expectation.answers[name]):
            size = wanted.abs() + typical
            gap = (got - wanted).abs().where(got != wanted, 0) / size
            worst.append(torch.stack([gap.square().mean(1).sqrt().max(), gap.max()]))
        row, element = torch.stack(worst).amax(0).tolist()
        return row, element


def _pieces(value: torch.Tensor, answer: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    columns = value.shape[-1] if value.dim() else 1
    rows = max(1, _PIECE_ELEMENTS // columns)
    for pair in zip(*(each.reshape(-1, columns).split(rows) for each in (value, answer)), strict=True):
        yield [each.to(value.device, torch.float32) for each in pair]
