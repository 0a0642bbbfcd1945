"""Transposed convolutions, as products that take only the taps that meet an input."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Contraction, Phases
from autokernel.codegen.lowering import convolutions
from autokernel.codegen.lowering.builder import (
    RULES,
    Builder,
    Definition,
    Operand,
    Point,
    padded,
    per_axis,
    require,
    require_fixed,
    rule,
)
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.pointwise import apply

_ordinary = RULES["convolution"]
_MIN_LINE, _MAX_WINDOW = 8, 2048  # beyond these, a blocked product is faster, padding and all


@rule("convolution")
def _convolution(
    builder: Builder,
    result: torch.Tensor,
    source: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Definition | tuple[Definition, ...]:
    if not transposed:
        geometry = stride, padding, dilation, transposed, output_padding
        return _ordinary(builder, result, source, weight, bias, *geometry, groups)
    require(result.is_floating_point(), "integer convolutions")
    require_fixed(result.shape, "transposed convolutions")
    inputs, group_outputs, *window = weight.shape
    group_inputs, pixels = inputs // groups, [result.shape[0], *result.shape[2:]]
    stride, padding, dilation = (per_axis(values, len(window)) for values in (stride, padding, dilation))
    require(not builder.for_gpu or max(stride) == 1, "strided transposed convolutions on a GPU")

    # With the taps reversed, tap t of output p reads the input at (p + start + t * dilation) / stride, if
    # that is whole.
    reaches = [(size - 1) * spacing for size, spacing in zip(window, dilation, strict=True)]
    starts = [margin - reach for margin, reach in zip(padding, reaches, strict=True)]
    firsts = [start // step for start, step in zip(starts, stride, strict=True)]
    lasts = [
        (size - 1 + margin) // step for size, margin, step in zip(pixels[1:], padding, stride, strict=True)
    ]
    suits_lines = pixels[-1] >= _MIN_LINE and math.prod(window) * group_inputs <= _MAX_WINDOW
    skips_taps = not builder.for_gpu and (max(stride) > 1 or suits_lines)
    if skips_taps:  # lines outside the input are skipped too, so only each line's ends are padded
        firsts[:-1], lasts[:-1] = [0] * (len(window) - 1), [size - 1 for size in source.shape[2:-1]]
    extents = [last - first + 1 for first, last in zip(firsts, lasts, strict=True)]

    def pad_channels_last(point: Point) -> Expr:
        place = [index.shift(position, first) for position, first in zip(point[1:-1], firsts, strict=True)]
        return padded(source, [point[0], point[-1], *place], 0.0)

    staged = builder.map(pad_channels_last, [pixels[0], *extents, inputs], dtype=result.dtype)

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

    packed = pack(builder, (groups, math.prod(window) * group_inputs, group_outputs), right)
    run = group_inputs * (window[-1] if stride[-1] == groups == dilation[-1] == 1 else 1)
    product = contract(builder, (groups, math.prod(pixels), group_outputs), left, packed, run)
    if skips_taps:
        kernel = builder.kernels[-1]
        assert isinstance(kernel, Contraction)
        *taps, _ = index.unflatten(index.dot([kernel.segment], [run]), [*window, group_inputs])
        taken = _meets_an_input(dividends(kernel.row, taps), extents)
        builder.kernels[-1] = replace(kernel, phases=Phases(pixels[-1], stride[-1], taken))

    def define(point: Point) -> Expr:
        group, column = index.unflatten(point[1], [groups, group_outputs])
        return product([group, index.dot([point[0], *point[2:]], index.contiguous_strides(pixels)), column])

    return convolutions.biased(define, bias)


def _meets_an_input(divisions: Sequence[tuple[Expr, int]], extents: Sequence[int]) -> Expr:
    conditions = [index.below(index.mod(*division), 1) for division in divisions]
    for (dividend, step), extent in zip(divisions[:-1], extents, strict=False):
        conditions += [index.below(index.dot([dividend], [-1]), 1), index.below(dividend, extent * step)]
    return functools.reduce(lambda all_before, each: apply("and", all_before, each), conditions)
