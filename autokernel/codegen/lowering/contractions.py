"""Matrix products, convolutions and attention, each as a Contraction on packed right sides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.kernels import Contraction, Pack, Softmax, Tensor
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
from autokernel.codegen.lowering.reductions import reduce, window_point

_MIN_GROUP_COLUMNS = 4  # with fewer outputs per group, vectors run better along the channels


def _pack(builder: Builder, shape: tuple[int, int, int], value: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
    batch, depth, column = map(var, shape)
    load = value(batch, depth, column)
    target = builder.tensor(shape, dtype=load.attr.dtype).tensor
    builder.kernels.append(Pack(target, batch, depth, column, load))
    return target


def _contract(
    builder: Builder,
    shape: tuple[int, int, int],
    left: Callable[[Expr, Expr, Expr], Expr],
    right: Tensor,
    run: int,
    softmax: Callable[[Expr, Expr], Softmax] | None = None,
) -> Operand:
    """The product of shape (batches, rows, columns). left(batch, row, k) is contiguous in runs of `run`."""
    result = builder.tensor(shape, dtype=right.dtype)
    batch, row, column = point = [var(size) for size in shape]
    segment, depth = var(right.shape[1] // run), var(run)
    hole = make("hole", "float", batch, row, column, attr="result")
    kernel = Contraction(
        target=result.tensor,
        batch=batch,
        row=row,
        column=column,
        segment=segment,
        depth=depth,
        left=left(batch, row, index.dot([segment, depth], [run, 1])),
        right=right,
        result=hole,
        address=index.dot(point, result.strides),
        body=hole,
        softmax=softmax and softmax(batch, row),
    )
    builder.kernels.append(kernel)
    return result


@rule("mm", "bmm")
def _product(builder: Builder, result: torch.Tensor, left: Operand, right: Operand) -> Operand:
    require(result.is_floating_point(), f"products of {result.dtype}")
    batches, rows, columns = (1, *result.shape)[-3:]
    depth = left.shape[-1]
    # The scheduler drops this copy where the rows can be read in place.
    staged = builder.map(left, left.shape, dtype=result.dtype)
    packed = _pack(builder, (batches, depth, columns), lambda *point: right(point))
    product = _contract(builder, (batches, rows, columns), lambda *point: staged(point), packed, depth)
    return replace(product, shape=tuple(result.shape), strides=product.strides[-result.ndim :])


@rule("addmm", "baddbmm")
def _biased_product(
    builder: Builder,
    result: torch.Tensor,
    bias: Operand,
    left: Operand,
    right: Operand,
    beta: float = 1,
    alpha: float = 1,
) -> Definition:
    product = _product(builder, result, left, right)

    def scaled(value: Expr, factor: float) -> Expr:
        return value if factor == 1 else apply("mul", value, factor)

    def define(point: Point) -> Expr:
        term = scaled(product(point), alpha)  # type: ignore[operator]
        return apply("add", term, scaled(bias(point), beta)) if beta else term

    return define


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
    _output_padding: Sequence[int],
    groups: int,
) -> Definition:
    require(not transposed and result.is_floating_point(), "transposed or integer convolutions")
    outputs, group_inputs, *window = weight.shape
    group_outputs = outputs // groups
    padding, dilation = per_axis(padding, len(window)), per_axis(dilation, len(window))

    def pad_channels_last(point: Point) -> Expr:
        place = [
            index.shift(position, -margin) for position, margin in zip(point[1:-1], padding, strict=True)
        ]
        return padded(source, [point[0], point[-1], *place], 0.0)

    extents = [size + 2 * margin for size, margin in zip(source.shape[2:], padding, strict=True)]
    staged = builder.map(pad_channels_last, [source.shape[0], *extents, source.shape[1]], dtype=result.dtype)

    def sample(image: Expr, pixel: Point, offsets: Point, group: Expr, channel: Expr) -> Expr:
        place = window_point(pixel, offsets, stride, (0,), dilation)
        return staged([image, *place, index.dot([group, channel], [group_inputs, 1])])

    def direct(point: Point) -> Expr:
        *offsets, channel = variables = [var(size) for size in (*window, group_inputs)]
        value = sample(point[0], point[2:], offsets, index.floordiv(point[1], group_outputs), channel)
        return reduce("sum", variables, apply("mul", value, filters([*offsets, channel, point[1]])))

    def through_product(point: Point) -> Expr:
        group, column = index.unflatten(point[1], [groups, group_outputs])
        return product([group, index.dot([point[0], *point[2:]], index.contiguous_strides(pixels)), column])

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

    if groups > 1 and group_outputs < _MIN_GROUP_COLUMNS:
        filters = builder.map(
            lambda point: weight([point[-1], point[-2], *point[:-2]]), [*window, group_inputs, outputs]
        )
        convolved = direct
    else:
        pixels = [result.shape[0], *result.shape[2:]]
        run = group_inputs * (window[-1] if groups == 1 and dilation[-1] == 1 else 1)
        packed = _pack(builder, (groups, math.prod(window) * group_inputs, group_outputs), right)
        product = _contract(builder, (groups, math.prod(pixels), group_outputs), left, packed, run)
        convolved = through_product
    return lambda point: apply("add", convolved(point), bias([point[1]])) if bias else convolved(point)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    builder: Builder,
    result: torch.Tensor,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> Definition:
    require(
        not dropout and (attn_mask is None or attn_mask.kind == "float"),
        "dropout or a bool mask in attention",
    )
    images, heads, rows, depth = query.shape
    keys, columns = value.shape[2:]

    def head_of(batch: Expr, of: Operand = query) -> list[Expr]:
        image, head = index.unflatten(batch, [images, heads])
        return [image, index.floordiv(head, heads // of.shape[1])]  # grouped queries share keys and values

    staged = builder.map(query, query.shape, dtype=result.dtype)
    batches = images * heads
    key_panels = _pack(builder, (batches, depth, keys), lambda b, d, k: key([*head_of(b, key), k, d]))
    value_panels = _pack(builder, (batches, keys, columns), lambda b, k, c: value([*head_of(b, value), k, c]))

    def softmax(batch: Expr, row: Expr) -> Softmax:
        position = var(keys)
        product = make("hole", "float", batch, row, position, attr="product")
        score = apply("mul", product, depth**-0.5 if scale is None else scale)
        if attn_mask is not None:
            score = apply("add", score, attn_mask([*head_of(batch), row, position]))
        return Softmax(position, product, score, value_panels, causal)

    mixed = _contract(
        builder,
        (batches, rows, columns),
        lambda b, r, d: staged([*head_of(b), r, d]),
        key_panels,
        depth,
        softmax,
    )
    return lambda point: mixed([index.dot(point[:2], [heads, 1]), *point[2:]])


@rule("_scaled_dot_product_flash_attention")
def _flash_attention(
    builder: Builder,
    result: torch.Tensor,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    require(not causal or query.shape[2] == key.shape[2], "causal attention that is aligned to the last key")
    return _attention(builder, result, query, key, value, dropout, causal, scale=scale)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    builder: Builder,
    result: torch.Tensor,
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    _keep_totals: bool,
    dropout: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    return _attention(builder, result, query, key, value, dropout, causal, attn_mask=bias, scale=scale)
