"""Convolutions. A CPU has kernels for most; the rest are products on the windows of a padded copy."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.convolution import Axis, Convolution
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    per_axis,
    require,
    rule,
)
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.movement import Padding
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.lowering.reductions import reduce
from autokernel.codegen.lowering.transposed import transposed_convolution
from autokernel.codegen.lowering.windows import as_images, padded_channels_last, window_point
from autokernel.codegen.size import varies

_MIN_GROUP_COLUMNS = 4  # with fewer outputs per group, vectors run better along the channels


@rule("convolution")
def _convolution(
    builder: Builder,
    result: Result,
    source: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Definition:
    require(result.dtype.is_floating_point, "integer convolutions")
    stride, padding, dilation = (per_axis(values, result.ndim - 2) for values in (stride, padding, dilation))
    lower = transposed_convolution if transposed else _ordinary_convolution
    convolved = lower(builder, result, source, weight, stride, padding, dilation, groups)
    return lambda point: apply("add", convolved(point), bias([point[1]])) if bias else convolved(point)


def _ordinary_convolution(
    builder: Builder,
    result: Result,
    source: Operand,
    weight: Operand,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Definition:
    outputs, group_inputs, *window = weight.shape
    group_outputs = outputs // groups
    depthwise = groups > 1 and group_inputs == group_outputs == 1
    narrow_groups = groups > 1 and group_outputs < _MIN_GROUP_COLUMNS
    fixed = all(type(size) is int for size in source.shape[1:])
    if not builder.for_gpu and fixed and len(window) <= 2 and (depthwise or not narrow_groups):
        axes = map(Axis, source.shape[2:], window, stride, padding, dilation, padding)
        return _sliding(builder, *_without_zero_padding(builder, source, [*axes]), weight, groups, depthwise)

    extents = [size + 2 * margin for size, margin in zip(source.shape[2:], padding, strict=True)]
    staged = padded_channels_last(builder, source, [-margin for margin in padding], extents)
    pixels = [result.shape[0], *result.shape[2:]]

    def sample(image: Expr, pixel: Point, offsets: Point, group: Expr, channel: Expr) -> Expr:
        place = window_point(pixel, offsets, stride, (0,), dilation)
        return staged([image, *place, index.dot([group, channel], [group_inputs, 1])])

    def direct(point: Point) -> Expr:
        *offsets, channel = variables = [var(size) for size in (*window, group_inputs)]
        value = sample(point[0], point[2:], offsets, index.floordiv(point[1], group_outputs), channel)
        return reduce("sum", variables, apply("mul", value, filters([*offsets, channel, point[1]])))

    def tap(k: Expr) -> Point:
        """The offsets in the window, then the channel."""
        if builder.for_gpu and not any(padding) and source.strides[-1] == 1 < window[-1] == stride[-1]:
            # In this order, both the patches and the filters can be read in place.
            channel, *offsets = index.unflatten(k, [group_inputs, *window])
            return [*offsets, channel]
        return index.unflatten(k, [*window, group_inputs])

    def left(group: Expr, row: Expr, k: Expr) -> Expr:
        image, *pixel = index.unflatten(row, pixels)
        *offsets, channel = tap(k)
        return sample(image, pixel, offsets, group, channel)

    def right(group: Expr, k: Expr, column: Expr) -> Expr:
        *offsets, channel = tap(k)
        return weight([index.dot([group, column], [group_outputs, 1]), channel, *offsets])

    if narrow_groups:
        filters = builder.map(
            lambda point: weight([point[-1], point[-2], *point[:-2]]), [*window, group_inputs, outputs]
        )
        return direct
    run = group_inputs * (window[-1] if groups == 1 and dilation[-1] == 1 else 1)
    packed = pack(builder, (groups, math.prod(window) * group_inputs, group_outputs), right)
    return as_images(contract(builder, (groups, math.prod(pixels), group_outputs), left, packed, run), pixels)


def _without_zero_padding(builder: Builder, source: Operand, axes: list[Axis]) -> tuple[Operand, list[Axis]]:
    """Zeros that an operator has put around the image become the convolution's own, and are never stored."""
    padding = builder.definitions.get(source)
    if not isinstance(padding, Padding) or padding.fill or any(padding.before[:2]):
        return source, axes
    inner = padding.source
    margins = [
        (before, outer - size - before)
        for outer, size, before in zip(source.shape[2:], inner.shape[2:], padding.before[2:], strict=True)
    ]
    if inner.shape[:2] != source.shape[:2] or varies(*inner.shape[2:]) or min(map(min, margins)) < 0:
        return source, axes
    return inner, [
        replace(axis, size=size, padding=axis.padding + before, trailing=axis.trailing + after)
        for axis, size, (before, after) in zip(axes, inner.shape[2:], margins, strict=True)
    ]


def _sliding(
    builder: Builder, source: Operand, axes: Sequence[Axis], weight: Operand, groups: int, depthwise: bool
) -> Definition:
    """A Convolution over one or two axes. With one, the image is a single line."""
    outputs, group_inputs, *window = weight.shape
    batches = 1 if depthwise else groups
    columns = outputs // batches

    def right(group: Expr, k: Expr, column: Expr) -> Expr:
        *offsets, channel = index.unflatten(k, [*window, group_inputs])
        return weight([index.dot([group, column], [columns, 1]), channel, *offsets])

    packed = pack(builder, (batches, math.prod(window) * group_inputs, columns), right)
    pixels = [source.shape[0], *(axis.results for axis in axes)]
    product = builder.tensor((batches, math.prod(pixels), columns))
    batch, row, column = place = [var(size) for size in product.shape]
    down, across = [Axis(), *axes][-2:]
    pointwise = all(axis == Axis(axis.size) for axis in axes)
    if pointwise:  # one long line takes less arithmetic on indices
        down, across = Axis(), Axis(down.size * across.size)
    image, channel, y, x = map(var, (*source.shape[:2], down.size, across.size))
    pixel = index.unflatten(x, source.shape[2:]) if pointwise else [y, x][-len(axes) :]
    hole = make("hole", "float", *place, attr="result")
    kernel = Convolution(
        target=product.tensor,
        batch=batch,
        row=row,
        column=column,
        segment=var(1),
        depth=var(1),
        left=source([image, channel, *pixel]),
        right=packed,
        result=hole,
        address=index.dot(place, product.strides),
        body=hole,
        image=image,
        channel=channel,
        y=y,
        x=x,
        down=down,
        across=across,
        depthwise=depthwise,
    )
    builder.kernels.append(kernel)
    return as_images(product, pixels)
