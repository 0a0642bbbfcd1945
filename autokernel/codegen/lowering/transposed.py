"""Transposed convolutions, as products that take only the taps that meet an input."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make
from autokernel.codegen.kernels import Contraction, Phases
from autokernel.codegen.lowering import convolutions  # noqa: F401 (its rule)
from autokernel.codegen.lowering.builder import (
    RULES,
    Builder,
    Definition,
    Operand,
    Point,
    padded,
    per_axis,
    require,
    rule,
)
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.pointwise import apply

_ordinary = RULES["convolution"]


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
    inputs, group_outputs, *window = weight.shape
    group_inputs, pixels = inputs // groups, [result.shape[0], *result.shape[2:]]
    stride, padding, dilation = (per_axis(values, len(window)) for values in (stride, padding, dilation))
    require(not builder.for_gpu or max(stride) == 1, "strided transposed convolutions on a GPU")

    # With the taps in reverse, tap t of the output at p reads the input at (p + start + t * dilation) / stride,
    # if that is whole.
    reaches = [(size - 1) * spacing for size, spacing in zip(window, dilation, strict=True)]
    starts = [margin - reach for margin, reach in zip(padding, reaches, strict=True)]
    firsts = [start // step for start, step in zip(starts, stride, strict=True)]
    extents = [
        (size - 1 + margin) // step - first + 1
        for size, margin, step, first in zip(pixels[1:], padding, stride, firsts, strict=True)
    ]

    def pad_channels_last(point: Point) -> Expr:
        place = [index.shift(position, first) for position, first in zip(point[1:-1], firsts, strict=True)]
        return padded(source, [point[0], point[-1], *place], 0.0)

    staged = builder.map(pad_channels_last, [pixels[0], *extents, inputs], dtype=result.dtype)

    def dividends(row: Expr, taps: Point) -> list[tuple[Expr, int]]:
        axes = zip(index.unflatten(row, pixels)[1:], taps, dilation, starts, stride, strict=True)
        return [(index.dot([p, t], [1, spacing], start % step), step) for p, t, spacing, start, step in axes]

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
    is_plain = max(stride) == groups == dilation[-1] == 1
    run = group_inputs * (window[-1] if is_plain else 1)
    product = contract(builder, (groups, math.prod(pixels), group_outputs), left, packed, run)
    if max(stride) > 1:
        kernel = builder.kernels[-1]
        assert isinstance(kernel, Contraction)
        divisions = dividends(kernel.row, index.unflatten(kernel.segment, window))
        taken, *others = (index.below(index.mod(*division), 1) for division in divisions)
        for whole in others:
            taken = make("and", "bool", taken, whole)
        builder.kernels[-1] = replace(kernel, phases=Phases(pixels[-1], stride[-1], taken))

    def define(point: Point) -> Expr:
        group, column = index.unflatten(point[1], [groups, group_outputs])
        value = product([group, index.dot([point[0], *point[2:]], index.contiguous_strides(pixels)), column])
        return apply("add", value, bias([point[1]])) if bias else value

    return define
