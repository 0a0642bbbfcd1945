"""Transposed convolutions, as products that take only the taps that meet an input."""

import functools
import math
from collections.abc import Sequence

from autokernel.codegen import index
from autokernel.codegen.convolution import suits_lines
from autokernel.codegen.expr import Expr, branch, const
from autokernel.codegen.kernels import Phases
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    padded,
    require_fixed,
)
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.lowering.windows import as_images, padded_channels_last
from autokernel.codegen.size import ceil_div


def transposed_convolution(
    builder: Builder,
    result: Result,
    source: Operand,
    weight: Operand,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Definition:
    require_fixed(result.shape, "transposed convolutions")
    inputs, group_outputs, *window = weight.shape
    group_inputs, pixels = inputs // groups, [result.shape[0], *result.shape[2:]]
    if builder.for_gpu and max(stride) > 1:
        return _by_phases(builder, result, source, weight, stride, padding, dilation, groups)

    # With the taps reversed, tap t of output p reads the input at (p + start + t * dilation) / stride, if
    # that is whole.
    reaches = [(size - 1) * spacing for size, spacing in zip(window, dilation, strict=True)]
    starts = [margin - reach for margin, reach in zip(padding, reaches, strict=True)]
    firsts = [start // step for start, step in zip(starts, stride, strict=True)]
    lasts = [
        (size - 1 + margin) // step for size, margin, step in zip(pixels[1:], padding, stride, strict=True)
    ]
    depth = math.prod(window) * group_inputs
    skips_taps = not builder.for_gpu and (max(stride) > 1 or suits_lines(pixels[-1], depth))
    if skips_taps:  # lines outside the input are skipped too, so only each line's ends are padded
        firsts[:-1], lasts[:-1] = [0] * (len(window) - 1), [size - 1 for size in source.shape[2:-1]]
    extents = [last - first + 1 for first, last in zip(firsts, lasts, strict=True)]
    staged = padded_channels_last(builder, source, firsts, extents)
    run = group_inputs * (window[-1] if stride[-1] == groups == dilation[-1] == 1 else 1)

    def dividends(row: Expr, taps: Point) -> list[tuple[Expr, int]]:
        axes = zip(index.unflatten(row, pixels)[1:], taps, dilation, starts, firsts, stride, strict=True)
        return [
            (index.dot([position, tap], [1, spacing], start - first * step), step)
            for position, tap, spacing, start, first, step in axes
        ]

    def left(group: Expr, row: Expr, k: Expr) -> Expr:
        *taps, channel = index.unflatten(k, [*window, group_inputs])
        place = [index.floordiv(*division) for division in dividends(row, taps)]
        image = index.unflatten(row, pixels)[0]
        return staged([image, *place, index.dot([group, channel], [group_inputs, 1])])

    def right(group: Expr, k: Expr, column: Expr) -> Expr:
        *taps, channel = index.unflatten(k, [*window, group_inputs])
        flipped = [index.dot([tap], [-1], size - 1) for tap, size in zip(taps, window, strict=True)]
        return weight([index.dot([group, channel], [group_inputs, 1]), column, *flipped])

    def phases(row: Expr, segment: Expr) -> Phases:
        *taps, _ = index.unflatten(index.dot([segment], [run]), [*window, group_inputs])
        return Phases(pixels[-1], stride[-1], _meets_an_input(dividends(row, taps), extents))

    packed = pack(builder, (groups, depth, group_outputs), right)
    shape = groups, math.prod(pixels), group_outputs
    product = contract(builder, shape, left, packed, run, phases=phases if skips_taps else None)
    return as_images(product, pixels)


def _by_phases(
    builder: Builder,
    result: Result,
    source: Operand,
    weight: Operand,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Definition:
    """One dense product. A row is a cell of `stride` outputs, and each place in it has its own columns.

    With p + padding = cell * stride + place, output p sums input[cell - j] * window[place + j * stride].
    """
    inputs, group_outputs, *window = weight.shape
    group_inputs = inputs // groups
    axes = list(zip(result.shape[2:], window, stride, padding, dilation, strict=True))
    taps = [ceil_div((size - 1) * spacing + 1, step) for _, size, step, _, spacing in axes]
    firsts = [margin // step for _, _, step, margin, _ in axes]
    counts = [(size - 1 + margin) // step - margin // step + 1 for size, _, step, margin, _ in axes]
    cells = [result.shape[0], *counts]
    staged = padded_channels_last(
        builder,
        source,
        [first - count + 1 for first, count in zip(firsts, taps, strict=True)],
        [size + count - 1 for size, count in zip(counts, taps, strict=True)],
    )

    def left(group: Expr, row: Expr, k: Expr) -> Expr:
        (image, *cell), (*tap, channel) = (
            index.unflatten(row, cells),
            index.unflatten(k, [*taps, group_inputs]),
        )
        place = [index.dot(pair, [1, 1]) for pair in zip(cell, tap, strict=True)]
        return staged([image, *place, index.dot([group, channel], [group_inputs, 1])])

    def spread(point: Point) -> Expr:
        *place, output = index.unflatten(point[1], [*stride, group_outputs])
        *tap, channel = index.unflatten(point[2], [*taps, group_inputs])
        reach = [
            index.dot([own, reversed_tap], [1, -step], (count - 1) * step)
            for own, reversed_tap, step, count in zip(place, tap, stride, taps, strict=True)
        ]
        at = map(index.floordiv, reach, dilation)
        value = padded(weight, [index.dot([point[0], channel], [group_inputs, 1]), output, *at], 0.0)
        for remainder in map(index.mod, reach, dilation):
            value = branch(index.below(remainder, 1), value, const(0, "float"))
        return value

    depth, columns = math.prod(taps) * group_inputs, math.prod(stride) * group_outputs
    weights = builder.map(spread, [groups, columns, depth], dtype=weight.tensor.dtype)
    packed = pack(builder, (groups, depth, columns), lambda group, k, column: weights([group, column, k]))
    product = contract(builder, (groups, math.prod(cells), columns), left, packed, group_inputs)

    def define(point: Point) -> Expr:
        group, output = index.unflatten(point[1], [groups, group_outputs])
        shifted = [
            index.shift(p, margin % step) for p, margin, step in zip(point[2:], padding, stride, strict=True)
        ]
        row = index.dot([point[0], *map(index.floordiv, shifted, stride)], index.contiguous_strides(cells))
        place = [*map(index.mod, shifted, stride), output]
        return product([group, row, index.dot(place, index.contiguous_strides([*stride, group_outputs]))])

    return define


def _meets_an_input(divisions: Sequence[tuple[Expr, int]], extents: Sequence[int]) -> Expr:
    conditions = [index.below(index.mod(*division), 1) for division in divisions]
    for (dividend, step), extent in zip(divisions[:-1], extents, strict=False):
        conditions += [index.below(index.dot([dividend], [-1]), 1), index.below(dividend, extent * step)]
    return functools.reduce(lambda all_before, each: apply("and", all_before, each), conditions)
