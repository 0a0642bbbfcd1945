"""How far one output tensor may lie from the fp64 result: about as far as rounding explains."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

# An error this large is an overflow or a tie that broke the other way. It says nothing about other rows.
_GROSS_ERROR = 1 / 64
# Values this large stand for "masked out", and do not set the scale of the rest.
_SENTINEL = 1e9
# Where eager's result is this many times the exact one, the terms cancel and both are mere residue.
_CANCELLATION = 100
_TIPPED = 0.5
_PIECE_ELEMENTS = {"cpu": 1 << 18}
_GPU_PIECE_ELEMENTS = 1 << 24


class ExpectedTensor:
    """An element may be off by its row's tolerance times (its own size + the tensor's typical size).

    The answer is kept in the host's memory. The arithmetic runs in pieces, on the device of `eager`.
    """

    def __init__(self, eager: torch.Tensor, exact: Any, nudged: Sequence[Any]) -> None:
        self.shape, self.dtype, self.device = eager.shape, eager.dtype, eager.device
        eager = _rows(eager)
        # Where shapes depend on values, another precision can give another shape.
        alike = [_rows(each) for each in (exact, *nudged) if getattr(each, "shape", None) == self.shape]
        exact, *nudged = alike or [eager]
        self._eager: torch.Tensor | None = None  # kept where it is an answer of its own
        self.typical, self._spare_rows = 0.0, 0
        self._wide = torch.float64 if self.dtype.itemsize == 8 else torch.float32
        if eager.is_floating_point() and eager.numel():
            # The best answer that the output's dtype can hold.
            self.exact = exact.to(self.dtype).to("cpu", copy=True)
            self._learn_tolerance(eager, nudged)
        else:
            self.exact = exact.to("cpu", copy=True)
            self._bounds = _integer_bounds(self.exact, eager.cpu(), [each.cpu() for each in nudged])

    @property
    def nbytes(self) -> int:
        return self.exact.nbytes * ((1 + (self._eager is not None)) if self.dtype.is_floating_point else 3)

    def spare_rows_like(self, tipped: Sequence[Any]) -> None:
        """As many rows may be off, by a finite amount, as change altogether in one of these answers."""
        for each in tipped:
            if self.dtype.is_floating_point and self.exact.numel() and each.shape == self.shape:
                count = int((self._row_errors(_rows(each)) > _TIPPED).count_nonzero())
                self._spare_rows = max(self._spare_rows, count)

    def mismatch(self, actual: Any, device: str | None = None, *, skip_nan: bool = False) -> str | None:
        """`device` is where `actual` was before it was copied. `skip_nan` passes unwritten elements."""
        if type(actual) is not torch.Tensor:
            return f"is not a plain torch.Tensor but a {type(actual).__name__}: {actual!r:.80}"
        found = actual.shape, actual.dtype, device or actual.device.type
        wanted = self.shape, self.dtype, self.device.type
        for what, got, right in zip(("shape", "dtype", "device"), found, wanted, strict=True):
            if got != right:
                return f"has {what} {got}, but the reference gives {right}"
        if actual.numel() == 0:
            return None
        actual = _rows(actual)
        worst = torch.cat([self._excess(actual, rows, skip_nan).amax(1) for rows in self._pieces()])
        if int((worst > 1).count_nonzero()) <= self._spare_rows and worst.isfinite().all():
            return None
        return self._describe(actual, skip_nan)

    def _learn_tolerance(self, eager: torch.Tensor, nudged: Sequence[torch.Tensor]) -> None:
        limits = torch.finfo(self.dtype)
        # Half precision accumulates in fp32, so the order of a sum hardly shows in it.
        floor, multiple = (2 * limits.eps, 3) if limits.bits < 32 else (128 * limits.eps, 8)
        self._underflow = max(2 * limits.tiny * limits.eps, 1e-35)
        self.typical = self._root_mean_square(self.exact)
        noise = self._row_errors(eager)
        if noise.max() > _CANCELLATION and noise.isfinite().all():
            residue = self._root_mean_square(eager)
            if residue > _CANCELLATION * self.typical:
                self.typical = 2 * multiple * residue / floor
                noise = self._row_errors(eager)
        broken = noise > max(_GROSS_ERROR, 8 * limits.eps)
        if broken.any():
            self._eager = eager.to("cpu", copy=True)
        shared = noise.where(~broken, 0).max()
        shaky = torch.zeros_like(noise)
        for each in nudged:
            moved = self._row_errors(each)
            shared = shared.maximum(moved.where(moved <= _GROSS_ERROR, 0).max())
            shaky = shaky.maximum(moved.nan_to_num(posinf=0))
        # A gross error that no nudge comes near is an overflow, and so no measure of rounding.
        noise = noise.where(~broken | (noise < _CANCELLATION * shaky), 0).maximum(shaky)
        self._tolerance = floor + multiple * noise.maximum(shared)

    def _pieces(self) -> Iterator[slice]:
        rows, columns = self.exact.shape
        step = max(1, _PIECE_ELEMENTS.get(self.device.type, _GPU_PIECE_ELEMENTS) // columns)
        return (slice(start, start + step) for start in range(0, rows, step))

    def _piece(self, tensor: torch.Tensor, rows: slice) -> torch.Tensor:
        return tensor[rows].to(self.device).to(self.dtype).to(self._wide)

    def _root_mean_square(self, tensor: torch.Tensor) -> float:
        total, count = 0.0, 0
        for rows in self._pieces():
            piece = self._piece(tensor, rows)
            ordinary = piece.abs() < _SENTINEL
            total += torch.linalg.vector_norm(piece.where(ordinary, 0), dtype=torch.float64).item() ** 2
            count += int(ordinary.count_nonzero())
        return math.sqrt(total / max(1, count))

    def _row_errors(self, values: torch.Tensor) -> torch.Tensor:
        errors = (self._errors(values, self.exact, rows).amax(1, keepdim=True) for rows in self._pieces())
        return torch.cat(list(errors)).cpu()

    def _errors(self, values: torch.Tensor, target: torch.Tensor, rows: slice) -> torch.Tensor:
        """Infinite where only one side is finite, or where NaN, inf and -inf are mixed up."""
        values, target = self._piece(values, rows), self._piece(target, rows)
        errors = (values - target).abs_().sub_(self._underflow).clamp_(min=0)
        errors /= target.abs().add_(self.typical + self._underflow)
        if errors.sum().isnan():
            agree = (values == target) | (values.isnan() & target.isnan())
            errors = errors.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
        return errors

    def _excess(self, actual: torch.Tensor, rows: slice, skip_nan: bool) -> torch.Tensor:
        """Each element's error in tolerances: above 1 it is wrong."""
        if not actual.is_floating_point():
            piece, (low, high) = actual[rows].cpu(), self._bounds
            return 2.0 * ((piece < low[rows]) | (piece > high[rows]))
        errors = self._errors(actual, self.exact, rows)
        if self._eager is not None:
            errors = errors.minimum(self._errors(actual, self._eager, rows))
        if skip_nan:
            errors.masked_fill_(self._piece(actual, rows).isnan(), 0)
        # An infinite tolerance would pass an infinite error as NaN.
        return errors.div_(self._tolerance[rows].to(self.device).clamp(max=1e30))

    def _describe(self, actual: torch.Tensor, skip_nan: bool) -> str:
        shape = self.shape or torch.Size([1])
        columns = actual.shape[1]
        wrong = torch.empty(actual.shape, dtype=torch.bool)
        worst, most = 0, 0.0
        for rows in self._pieces():
            excess = self._excess(actual, rows, skip_nan)
            wrong[rows] = excess > 1
            if (peak := excess.max().item()) > most:
                worst, most = rows.start * columns + int(excess.argmax()), peak
        wrong = wrong.reshape(shape)
        spans = []
        for axis, size in enumerate(shape):
            hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
            spans.append(f"{int(hit[0])}:{int(hit[-1]) + 1}")
        row, column = divmod(worst, columns)
        got, wanted = actual[row, column].item(), self.exact[row, column].item()
        text = (
            f"differs in {int(wrong.count_nonzero())} of {wrong.numel()} elements, within "
            f"[{', '.join(spans)}] of shape {list(shape)}; the worst, at "
            f"{[int(index) for index in np.unravel_index(worst, shape)]}, "
            f"is {got:.8g} and should be {wanted:.8g}"
        )
        if actual.is_floating_point() and math.isfinite(got - wanted):
            allowed = self._tolerance[row].item() * (abs(wanted) + self.typical)
            return f"{text} (off by {abs(got - wanted):.2g}; rounding explains {allowed:.2g})"
        return text


def _integer_bounds(
    exact: torch.Tensor, eager: torch.Tensor, nudged: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """At a tie, a quantised value may be next to those that were seen, and an index may be any."""
    if exact.dtype != eager.dtype or not exact.numel():
        return eager.clone(), eager.clone()
    low, high = exact.minimum(eager), exact.maximum(eager)
    tied = torch.zeros_like(exact, dtype=torch.bool)
    for each in nudged:
        low, high, tied = low.minimum(each), high.maximum(each), tied | (each != exact)
    if exact.dtype == torch.bool:
        return low, high
    limits = torch.iinfo(exact.dtype)
    if exact.dtype == torch.int8:
        return low - (tied & (low > limits.min)).char(), high + (tied & (high < limits.max)).char()
    return low.masked_fill(tied, min(0, int(low.min()))), high.masked_fill(tied, limits.max)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() > 1 and tensor.numel() else 1)
