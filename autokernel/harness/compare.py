"""The one comparison: an output may be about as far from the fp64 result as rounding explains."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Leaves = dict[str, Any]

# An error this large is an overflow or a tie that broke the other way. It says nothing about other rows.
_GROSS_ERROR = 1 / 64
# Values this large stand for "masked out", and do not set the scale of the rest.
_SENTINEL = 1e9
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def compare(actual: Any, eager: Any, exact: Any, nudged: Sequence[Any] = ()) -> str | None:
    """Why `actual` is wrong, or None.

    `eager` is the reference's output and `exact` its output in fp64. `nudged` are fp64 outputs for inputs
    that were moved by a few roundings: they show where the problem itself is ill-conditioned.
    """
    return Expectation(eager, exact, nudged).mismatch(leaves(actual))


def leaves(tree: Any, name: str = "output", _parents: tuple[int, ...] = ()) -> Leaves:
    """The tensors and plain values in nested containers and objects, by path."""
    if isinstance(tree, torch.Tensor) and tree.is_complex():
        return {f"{name}.real": tree.real, f"{name}.imag": tree.imag.resolve_neg()}
    if isinstance(tree, (torch.Tensor, *_PLAIN)):
        return {name: tree}
    if id(tree) in _parents or callable(tree):
        return {}
    if isinstance(tree, Mapping):
        children = {f"{name}[{key!r}]": child for key, child in tree.items()}
    elif isinstance(tree, list | tuple):
        children = {f"{name}[{index}]": child for index, child in enumerate(tree)}
    elif hasattr(tree, "__dict__"):
        children = {f"{name}.{key}": child for key, child in vars(tree).items()}
    else:
        return {name: tree if hasattr(tree, "__len__") else f"a {type(tree).__name__}"}
    found: Leaves = {}
    for path, child in children.items():
        found |= leaves(child, path, (*_parents, id(tree)))
    return found


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype:
        return False
    if first.is_floating_point():
        integer = getattr(torch, f"int{8 * first.element_size()}")
        first, second = first.view(integer), second.view(integer)
    return torch.equal(first, second)


class Expectation:
    """What `compare` learns from the reference, kept so that many candidates can be held to it."""

    def __init__(self, eager: Any, exact: Any, nudged: Sequence[Any] = ()) -> None:
        exact_leaves, nudged_leaves = leaves(exact), [leaves(tree) for tree in nudged]
        self._leaves: Leaves = {}
        for name, value in leaves(eager).items():
            if isinstance(value, torch.Tensor):
                value = _ExpectedTensor(
                    value, exact_leaves.get(name), [each.get(name) for each in nudged_leaves]
                )
            self._leaves[name] = value

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self._leaves.values() if isinstance(leaf, _ExpectedTensor))

    def mismatch(self, actual: Leaves) -> str | None:
        if actual.keys() != self._leaves.keys():
            return f"returned {_some(actual)}, but the reference returns {_some(self._leaves)}"
        for name, expected in self._leaves.items():
            if isinstance(expected, _ExpectedTensor):
                if fault := expected.mismatch(actual[name]):
                    return f"{name} {fault}"
            elif not _same_value(actual[name], expected):
                return f"{name} is {actual[name]!r:.80}, but the reference gives {expected!r:.80}"
        return None


class _ExpectedTensor:
    """An element may be off by its row's tolerance times (its own size + the tensor's typical size)."""

    def __init__(self, eager: torch.Tensor, exact: Any, nudged: Sequence[Any]) -> None:
        self._form = eager.shape, eager.dtype, eager.device
        eager = _rows(eager)
        # Where shapes depend on values, another precision can give another shape.
        alike = [_rows(each) for each in (exact, *nudged) if getattr(each, "shape", None) == self._form[0]]
        exact, *nudged = alike or [eager]
        self._eager: torch.Tensor | None = None  # kept where it is an answer of its own
        if not eager.is_floating_point() or eager.numel() == 0:
            self._exact, self._eager = exact, eager
            self._tied = torch.zeros_like(eager, dtype=torch.bool)
            for each in nudged:
                self._tied |= each != exact
            return

        limits = torch.finfo(self._form[1])
        # Half precision accumulates in fp32, so the order of a sum hardly shows in it.
        floor, multiple = (2 * limits.eps, 3) if limits.bits < 32 else (128 * limits.eps, 8)
        self._underflow = max(2 * limits.tiny * limits.eps, 1e-35)
        self._exact = self._rounded(exact)
        ordinary = self._exact.abs() < _SENTINEL
        total = torch.linalg.vector_norm(self._exact.where(ordinary, 0)).item()
        self._typical = total / math.sqrt(max(1, int(ordinary.count_nonzero())))

        noise = self._errors(eager.to(self._exact.dtype), self._exact).amax(1, keepdim=True)
        broken = noise > max(_GROSS_ERROR, 8 * limits.eps)
        if broken.any():
            self._eager = eager.to(self._exact.dtype)
        noise = noise.where(~broken, 0)
        shared = noise.max()
        for each in nudged:
            moved = self._errors(self._rounded(each), self._exact).amax(1, keepdim=True)
            shared = shared.maximum(moved.where(moved <= _GROSS_ERROR, 0).max())
            noise = noise.maximum(moved.nan_to_num(posinf=0))
        self._tolerance = floor + multiple * noise.maximum(shared)

    @property
    def nbytes(self) -> int:
        return self._exact.nbytes + (0 if self._eager is None else self._eager.nbytes)

    def mismatch(self, actual: Any) -> str | None:
        if type(actual) is not torch.Tensor:
            return f"is not a plain torch.Tensor but a {type(actual).__name__}: {actual!r:.80}"
        found = actual.shape, actual.dtype, actual.device
        for what, got, wanted in zip(("shape", "dtype", "device"), found, self._form, strict=True):
            if got != wanted:
                return f"has {what} {got}, but the reference gives {wanted}"
        if actual.numel() == 0:
            return None
        actual = _rows(actual)
        if not actual.is_floating_point():
            wrong = (actual != self._exact) & (actual != self._eager) & ~self._tied
            return self._describe(actual, wrong, wrong.byte()) if wrong.any() else None
        actual = actual.to(self._exact.dtype)
        errors = self._errors(actual, self._exact)
        if self._eager is not None:
            errors = errors.minimum(self._errors(actual, self._eager))
        if (errors.amax(1, keepdim=True) <= self._tolerance).all():
            return None
        return self._describe(actual, errors > self._tolerance, errors / self._tolerance)

    def _rounded(self, exact: torch.Tensor) -> torch.Tensor:
        """The best answer that the output's dtype can hold."""
        dtype = self._form[1]
        return exact.to(dtype).to(torch.float64 if dtype.itemsize == 8 else torch.float32)

    def _errors(self, values: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Infinite where only one side is finite, or where NaN, inf and -inf are mixed up."""
        errors = (values - target).abs_().sub_(self._underflow).clamp_(min=0)
        errors /= target.abs().add_(self._typical + self._underflow)
        if errors.sum().isnan():
            agree = (values == target) | (values.isnan() & target.isnan())
            errors = errors.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
        return errors

    def _describe(self, actual: torch.Tensor, wrong: torch.Tensor, badness: torch.Tensor) -> str:
        shape = self._form[0] or torch.Size([1])
        wrong = wrong.reshape(shape)
        spans = []
        for axis, size in enumerate(shape):
            hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
            spans.append(f"{int(hit[0])}:{int(hit[-1]) + 1}")
        worst = int(badness.argmax())
        row, column = divmod(worst, actual.shape[1])
        got, wanted = actual[row, column].item(), self._exact[row, column].item()
        text = (
            f"differs in {int(wrong.count_nonzero())} of {wrong.numel()} elements, within "
            f"[{', '.join(spans)}] of shape {list(shape)}; the worst, at "
            f"{[int(index) for index in np.unravel_index(worst, shape)]}, "
            f"is {got:.8g} and should be {wanted:.8g}"
        )
        if actual.is_floating_point() and math.isfinite(got - wanted):
            allowed = self._tolerance[row].item() * (abs(wanted) + self._typical)
            return f"{text} (off by {abs(got - wanted):.2g}; rounding explains {allowed:.2g})"
        return text


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 and tensor.numel() else 1)


def _same_value(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-5) or (math.isnan(actual) and math.isnan(expected))
    equal = actual == expected
    return equal if isinstance(equal, bool) else bool(equal.all())


def _some(found: Leaves) -> str:
    return ", ".join(list(found)[:6]) + (f" and {len(found) - 6} more" if len(found) > 6 else "") or "nothing"
