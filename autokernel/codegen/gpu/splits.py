"""Contractions split along their sum. A second kernel joins the parts in order, so every run agrees."""

import math

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, const, make, var
from autokernel.codegen.gpu.contractions import finish
from autokernel.codegen.kernels import Attention, Map, Product, Tensor
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import varies

MIN_DOT = 16  # the least extent of each axis of a product on tensor cores
_LEAST_VARYING = 64  # a size that varies may be far greater than in the example


def power_of_two(at_least: float) -> int:
    return 1 << (max(1, math.ceil(at_least)) - 1).bit_length()


def padded(extent: int) -> int:
    """The side of a product's tile that holds `extent`."""
    return max(_LEAST_VARYING if varies(extent) else MIN_DOT, power_of_two(extent))


def even_splits(steps: int, wanted: int) -> int:
    """The most splits up to `wanted` of which none is empty, if each takes ceil(steps / splits) steps."""
    return math.ceil(steps / math.ceil(steps / max(1, wanted)))


class Partials:
    """The fp32 buffer in which each split leaves some planes of values, one for every result.

    A Product has a plane for each of its sums. An Attention has three: the result over the split's keys,
    their greatest score, and the sum of exp(score - greatest), which is 0 if all scores are -inf.
    """

    def __init__(self, kernel: Product | Attention, splits: int) -> None:
        self.split = var(splits)
        self._kernel, self._point = kernel, (self.split, kernel.batch, kernel.row, kernel.column)
        planes = len(kernel.results) if isinstance(kernel, Product) else 3
        shape = (planes, *(axis.attr for axis in self._point))
        self.tensor = Tensor(f"{kernel.target.name}_parts", shape, index.contiguous_strides(shape))
        self.addresses = [
            index.dot([index.literal(plane), *self._point], self.tensor.strides) for plane in range(planes)
        ]

    def joined(self) -> list[Map]:
        """The kernels that join the splits and run the epilogue."""
        kernel, planes = self._kernel, [self.tensor.load(address) for address in self.addresses]
        if isinstance(kernel, Product):
            sums = [self._reduce("sum", plane) for plane in planes]
            return finish(kernel, dict(zip(kernel.results, sums, strict=True)))
        result, top, total = planes
        share = apply("exp", apply("sub", top, self._reduce("max", top)))
        weight = _unless_empty(total, apply("mul", total, share))
        weights, mixed = self._reduce("sum", weight), self._reduce("sum", apply("mul", weight, result))
        mean = apply("div", mixed, weights)
        return finish(kernel, {kernel.result: mean if kernel.empty_is_nan else _unless_empty(weights, mean)})

    def _reduce(self, combine: str, term: Expr) -> Expr:
        own = var(self.split.attr)
        return make("reduce", "float", own, substitution({self.split: own})(term), attr=combine)


def _unless_empty(total: Expr, value: Expr) -> Expr:
    zero = const(0, "float")
    return make("where", "float", make("eq", "bool", total, zero), zero, value)
