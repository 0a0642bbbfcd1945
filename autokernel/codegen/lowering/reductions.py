"""Reductions over axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, cast, const, make, var
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    require,
    require_fixed,
    rule,
)
from autokernel.codegen.lowering.pointwise import apply

Axes = Sequence[int] | int | None
_EXACT_COUNT = 2**24  # reductions run in fp32


def reduce(combine: str, variables: Sequence[Expr], body: Expr) -> Expr:
    """The first variable runs outermost. One of extent 1 gets no loop."""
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
        result: Result,
        source: Operand,
        axes: Axes = None,
        keepdim: bool = False,
        **_options: Any,
    ) -> Definition:
        require(not isinstance(axes, Operand), f"this form of {names[0]}")
        over = _Reduction(source, axes)
        counts = source.kind == "bool" and over.count <= _EXACT_COUNT
        require(result.dtype.is_floating_point or counts, f"{names[0]} of integers")
        if averaged:
            return lambda point: apply("div", over(combine, point), over.count)
        return lambda point: over(combine, point)


_over_axes("sum", "sum")
_over_axes("sum", "mean", averaged=True)
_over_axes("max", "amax")
_over_axes("min", "amin")


@rule("prod")
def _product(
    builder: Builder, result: Result, source: Operand, axis: Axes = None, *_args: Any, **_options: Any
) -> Definition:
    require(result.dtype.is_floating_point and not builder.for_gpu, "prod of integers or on a GPU")
    over = _Reduction(source, axis)
    return lambda point: over("prod", point)


def _extreme(combine: str) -> None:
    @rule(combine)
    def with_position(
        builder: Builder, _: Result, source: Operand, axis: Axes = None, keepdim: bool = False
    ) -> tuple[Definition, Definition]:
        require(not isinstance(axis, Operand), f"this form of {combine}")
        require(source.kind != "int", f"{combine} of integers")
        over = _Reduction(source, axis)
        extreme = builder.map(lambda point: over(combine, point), over.kept_shape)

        def first_position(point: Point) -> Expr:
            full, sizes = over.keepdim(point), [source.shape[each] for each in over.axes]
            best, position = extreme(full), var(over.count)
            for each, digit in zip(over.axes, index.unflatten(position, sizes), strict=True):
                full[each] = digit
            value = cast(source(full), "float")
            found = apply("or", make("eq", "bool", value, best), make("ne", "bool", value, value))
            place = make("where", "float", found, positions([position]), const(math.inf, "float"))
            return reduce("min", [position], place)

        positions = builder.map(lambda point: point[0], [over.count])
        first = builder.map(first_position, over.kept_shape)  # as floats, which run in vectors

        def position(point: Point) -> Expr:
            require(over.count <= _EXACT_COUNT, f"positions among more than {_EXACT_COUNT:,} elements")
            return first(over.keepdim(point))

        return (lambda point: extreme(over.keepdim(point))), position

    @rule(f"arg{combine}")
    def position_only(
        builder: Builder, result: Result, source: Operand, axis: Axes = None, keepdim: bool = False
    ) -> Definition:
        return with_position(builder, result, source, axis)[1]


_extreme("max")
_extreme("min")


@rule("any")
def _any(_: Builder, result: Result, source: Operand, axes: Axes = None, keepdim: bool = False) -> Definition:
    require(axes != [], "any over no axis")
    over = _Reduction(source, axes)
    return lambda point: over("max", point, lambda x: cast(cast(x, "bool"), "float"))


@rule("var_mean")
def _variance_and_mean(
    builder: Builder,
    _: Result,
    source: Operand,
    axes: Axes = None,
    *,
    correction: float | None = None,
    **_options: Any,
) -> tuple[Definition, Definition]:
    over = _Reduction(source, axes)
    correction = 1 if correction is None else correction
    if correction in (0, 1):
        freedom: float = over.count - int(correction)  # `std` passes a float, which would fix a varying size
    else:
        require_fixed([over.count], "this correction for variances")
        freedom = max(0, over.count - correction)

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
        return apply("div", squares, freedom)

    return define_variance, lambda point: mean(over.keepdim(point))


@rule("var")
def _variance(
    builder: Builder, result: Result, source: Operand, axes: Axes = None, **options: Any
) -> Definition:
    return _variance_and_mean(builder, result, source, axes, **options)[0]


@rule("native_group_norm")
def _group_norm(
    builder: Builder,
    result: Result,
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    images: int,
    channels: int,
    _pixels: int,
    groups: int,
    epsilon: float,
) -> tuple[Definition, ...]:
    members, (image_stride, channel_stride, *pixel_strides) = channels // groups, source.strides
    if channel_stride == 1 < members and math.prod(source.shape[2:]) > 1 and not builder.for_gpu:
        return _group_norm_along_channels(builder, source, weight, bias, members, epsilon)
    grouped = replace(
        source,
        shape=(images, groups, members, *source.shape[2:]),
        strides=(image_stride, members * channel_stride, channel_stride, *pixel_strides),
    )
    inside = range(2, len(grouped.shape))
    variance, mean = _variance_and_mean(builder, result, grouped, inside, correction=0)
    scale = builder.map(
        lambda point: apply("div", 1, apply("sqrt", apply("add", variance(point), epsilon))), (images, groups)
    )

    def define(point: Point) -> Expr:
        group, channel = [point[0], index.floordiv(point[1], members)], point[1:2]
        factor = apply("mul", scale(group), weight(channel)) if weight else scale(group)
        scaled = apply("mul", apply("sub", source(point), mean(group)), factor)
        return apply("add", scaled, bias(channel)) if bias else scaled

    return define, mean, scale


def _group_norm_along_channels(
    builder: Builder,
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    members: int,
    epsilon: float,
) -> tuple[Definition, ...]:
    """A group is a sliver of each pixel. So channels are summed side by side, and then joined in groups."""
    over = _Reduction(source, range(2, len(source.shape)))
    shape, corner = source.shape[:2], [index.literal(0)] * len(over.axes)

    def member(point: Point, which: Expr) -> Point:
        return [point[0], index.dot([index.floordiv(point[1], members), which], [members, 1])]

    def group_mean(term: Callable[[Expr, Point], Expr]) -> Definition:
        sums = builder.map(lambda point: over("sum", point, lambda x: term(x, point)), shape)
        which = var(members)
        return lambda point: apply(
            "div", reduce("sum", [which], sums(member(point, which))), over.count * members
        )

    def first(point: Point) -> Expr:
        return source([*member(point, index.literal(0)), *corner])

    offset = group_mean(lambda x, point: apply("sub", x, first(point)))
    mean = builder.map(lambda point: apply("add", first(point), offset(point)), shape)
    variance = group_mean(lambda x, point: apply("mul", *[apply("sub", x, mean(point))] * 2))

    def scale(point: Point) -> Expr:
        return apply("div", 1, apply("sqrt", apply("add", variance(point), epsilon)))

    factor = builder.map(lambda point: apply("mul", scale(point), weight(point[1:]) if weight else 1), shape)

    def define(point: Point) -> Expr:
        scaled = apply("mul", apply("sub", source(point), mean(point[:2])), factor(point[:2]))
        return apply("add", scaled, bias(point[1:2])) if bias else scaled

    def by_group(statistic: Definition) -> Definition:
        return lambda point: statistic([point[0], index.dot(point[1:2], [members])])

    return define, by_group(mean), by_group(scale)
