"""Reductions over axes and over windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, cast, make, var
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    padded,
    per_axis,
    require,
    rule,
)
from autokernel.codegen.lowering.pointwise import apply

Axes = Sequence[int] | int | None
_EXACT_COUNT = 2**24  # reductions run in fp32


def reduce(combine: str, variables: Sequence[Expr], body: Expr) -> Expr:
    for variable in reversed(variables):
        if variable.attr > 1:
            body = make("reduce", "float", variable, body, attr=combine)
        else:
            require(variable not in body.free, "this reduction over one element")
    return body


class _Reduction:
    """Reduces over some axes of `source`. Axes that are adjacent in memory share one loop."""

    def __init__(self, source: Operand, axes: Axes) -> None:
        rank = len(source.shape)
        listed = [axes] if isinstance(axes, int) else axes or range(rank)
        self.axes = sorted({axis % rank for axis in listed}) if rank else []
        self.count = math.prod(source.shape[axis] for axis in self.axes)
        self.kept_shape = [1 if axis in self.axes else size for axis, size in enumerate(source.shape)]
        self._source = source

    def keepdim(self, point: Point) -> list[Expr]:
        """The source's first element that reduces into the result's `point`."""
        full = list(point)
        if len(full) < len(self.kept_shape):
            for axis in self.axes:
                full.insert(axis, index.literal(0))
        return full

    def __call__(self, combine: str, point: Point, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        shape, strides = self._source.shape, self._source.strides
        loops: list[list[int]] = []
        for axis in sorted((axis for axis in self.axes if shape[axis] > 1), key=lambda axis: -strides[axis]):
            if loops and strides[loops[-1][-1]] == strides[axis] * shape[axis]:
                loops[-1].append(axis)
            else:
                loops.append([axis])
        full = self.keepdim(point)
        variables = [var(math.prod(shape[axis] for axis in loop)) for loop in loops]
        for loop, variable in zip(loops, variables, strict=True):
            for axis, position in zip(
                loop, index.unflatten(variable, [shape[axis] for axis in loop]), strict=True
            ):
                full[axis] = position
        return reduce(combine, variables, term(cast(self._source(full), "float")))


def _over_axes(combine: str, *names: str, averaged: bool = False) -> None:
    @rule(*names)
    def lower(
        _: Builder,
        result: torch.Tensor,
        source: Operand,
        axes: Axes = None,
        keepdim: bool = False,
        **_options: Any,
    ) -> Definition:
        require(not isinstance(axes, Operand), f"this form of {names[0]}")
        over = _Reduction(source, axes)
        counts = source.kind == "bool" and over.count <= _EXACT_COUNT
        require(result.is_floating_point() or counts, f"{names[0]} of integers")
        if averaged:
            return lambda point: apply("div", over(combine, point), over.count)
        return lambda point: over(combine, point)


_over_axes("sum", "sum")
_over_axes("sum", "mean", averaged=True)
_over_axes("max", "amax", "max")
_over_axes("min", "amin", "min")


@rule("any")
def _any(
    _: Builder, result: torch.Tensor, source: Operand, axes: Axes = None, keepdim: bool = False
) -> Definition:
    require(axes != [], "any over no axis")
    over = _Reduction(source, axes)
    return lambda point: over("max", point, lambda x: cast(cast(x, "bool"), "float"))


@rule("var_mean")
def _variance_and_mean(
    builder: Builder,
    _: torch.Tensor,
    source: Operand,
    axes: Axes = None,
    *,
    correction: Any = None,
    **_options: Any,
) -> tuple[Definition, Definition]:
    over = _Reduction(source, axes)

    # Measured from the first element, the mean of a constant row is exact and its variance is zero.
    def define_mean(point: Point) -> Expr:
        first = source(point)
        return apply(
            "add", first, apply("div", over("sum", point, lambda x: apply("sub", x, first)), over.count)
        )

    mean = builder.map(define_mean, over.kept_shape)

    def define_variance(point: Point) -> Expr:
        center = mean(over.keepdim(point))
        squares = over("sum", point, lambda x: apply("mul", apply("sub", x, center), apply("sub", x, center)))
        return apply("div", squares, max(0, over.count - (1 if correction is None else correction)))

    return define_variance, lambda point: mean(over.keepdim(point))


@rule("var")
def _variance(
    builder: Builder, result: torch.Tensor, source: Operand, axes: Axes = None, **options: Any
) -> Any:
    return _variance_and_mean(builder, result, source, axes, **options)[0]  # type: ignore[index]


def window_point(
    point: Point, offsets: Point, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Expr]:
    """Where the element `offsets` of the window at `point` lies in the unpadded input."""
    axes = len(offsets)
    return [
        index.dot([position, offset], [step, spacing], -margin)
        for position, offset, step, margin, spacing in zip(
            point,
            offsets,
            per_axis(stride, axes),
            per_axis(padding, axes),
            per_axis(dilation, axes),
            strict=True,
        )
    ]


def _pool(combine: str, fill: float, source: Operand, size: Sequence[int], *geometry: Any) -> Definition:
    def define(point: Point) -> Expr:
        offsets = [var(extent) for extent in per_axis(size, 2)]
        place = [*point[:-2], *window_point(point[-2:], offsets, *geometry)]
        return reduce(combine, offsets, padded(source, place, fill))

    require(source.kind == "float", "pooling of integers")
    return define


@rule("max_pool2d_with_indices")
def _max_pool(
    _: Builder,
    result: torch.Tensor,
    source: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Definition:
    return _pool("max", -math.inf, source, size, stride or size, padding, dilation)


@rule("avg_pool2d")
def _average_pool(
    _: Builder,
    result: torch.Tensor,
    source: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Definition:
    require(not ceil_mode and (count_include_pad or not any(padding)), "average pooling over partial windows")
    total = _pool("sum", 0.0, source, size, stride or size, padding, (1,))
    return lambda point: apply("div", total(point), divisor or math.prod(per_axis(size, 2)))
