"""Exact answers to slightly different questions. They show what rounding can do to the real one."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from autokernel.harness.compare import Leaves
from autokernel.harness.examples import Examples
from autokernel.harness.precision import STEPS, UNORDERED_TIES, Float64Mode, ShakenMode

RunExactly = Callable[[list[Any], Float64Mode | None], Leaves]

# One nudged run is evidence enough where an output has many rows.
_LARGE_OUTPUT_ELEMENTS = 1 << 17
_NUDGE_ROUNDINGS = 8
_TIPPING_ROUNDINGS = 4
_FP32 = torch.finfo(torch.float32).eps
# These select and compare without rounding, so a problem made of them has one answer even at a tie.
_UNROUNDED = {
    *("argmax", "argmin", "max", "min", "amax", "amin", "maximum", "minimum", "cummax", "cummin", "clamp"),
    *("gt", "ge", "lt", "le", "eq", "ne", "where", "masked_fill", "abs", "neg", "sign", "relu", "threshold"),
    *("max_pool2d_with_indices", "clone", "_to_copy", "any", "all", *STEPS),
}


class Conditioning:
    """`operators` are the reference's, in order. `rounding` is the epsilon of its coarsest operand."""

    def __init__(self, examples: Examples, run: RunExactly, operators: list[str], rounding: float) -> None:
        self._examples, self._run, self._operators, self._rounding = examples, run, operators, rounding

    def nudged(self, inputs: list[Any], outputs: list[torch.Tensor]) -> list[Leaves]:
        if _UNROUNDED.issuperset(self._operators):
            return []
        stepped = self._uses(STEPS) or not all(output.is_floating_point() for output in outputs)
        large = sum(output.numel() for output in outputs) > _LARGE_OUTPUT_ELEMENTS
        count = (4 if large else 8) if stepped else (1 if large else 4)
        # Half precision computes in fp32, but what it rounds on the way can tip a step.
        step = max(_NUDGE_ROUNDINGS * min(self._rounding, _FP32), 2 * self._rounding * stepped)
        # Among many elements, eager's own error shows what rounding on the way does.
        shaken = (stepped or not large) and self._rounding >= _FP32
        return [
            self._run(
                self._examples.nudged(inputs, number, step, off_zero=self._uses(UNORDERED_TIES)),
                ShakenMode(number, step) if shaken else None,
            )
            for number in range(count)
        ]

    def tipped(self, inputs: list[Any]) -> list[Leaves]:
        """A softmax of large scores picks a winner, and their rounding decides a close race."""
        computed = [name for name in self._operators if name not in _UNROUNDED][1:]
        if self._rounding <= _FP32 or not any("softmax" in name or "attention" in name for name in computed):
            return []
        step = _TIPPING_ROUNDINGS * self._rounding
        return [
            self._run(self._examples.nudged(inputs, number, step, off_zero=False), None) for number in (0, 1)
        ]

    def _uses(self, operators: Collection[str]) -> bool:
        return any(name in operators for name in self._operators)
