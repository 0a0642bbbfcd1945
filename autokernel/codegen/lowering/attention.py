"""Attention, as a Contraction with an online softmax."""

import math
from collections.abc import Callable

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, const, make, var
from autokernel.codegen.kernels import Softmax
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
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.lowering.reductions import reduce


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    builder: Builder,
    result: Result,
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
    factor = float(depth) ** -0.5 if scale is None else scale
    require_fixed([depth], "attention heads")
    if rows == 1 and not causal and not builder.for_gpu:
        return _one_query(builder, query, key, value, attn_mask, factor)

    def head_of(batch: Expr, of: Operand = query) -> list[Expr]:
        image, head = index.unflatten(batch, [images, heads])
        return [image, index.floordiv(head, heads // of.shape[1])]  # grouped queries share keys and values

    staged = builder.map(query, query.shape, dtype=result.dtype)
    batches = images * heads
    key_panels = pack(builder, (batches, depth, keys), lambda b, d, k: key([*head_of(b, key), k, d]))
    value_panels = pack(builder, (batches, keys, columns), lambda b, k, c: value([*head_of(b, value), k, c]))

    def softmax(batch: Expr, row: Expr) -> Softmax:
        position = var(keys)
        product = make("hole", "float", batch, row, position, attr="product")
        score = apply("mul", product, factor)
        if attn_mask is not None:
            score = apply("add", score, attn_mask([*head_of(batch), row, position]))
        return Softmax(position, product, score, value_panels, causal, masked=attn_mask is not None)

    mixed = contract(
        builder,
        (batches, rows, columns),
        lambda b, r, d: staged([*head_of(b), r, d]),
        key_panels,
        depth,
        softmax,
    )
    return lambda point: mixed([index.dot(point[:2], [heads, 1]), *point[2:]])


def _one_query(
    builder: Builder, query: Operand, key: Operand, value: Operand, mask: Operand | None, factor: float
) -> Definition:
    """A decoding step reads each key and value once, so packing them would cost more than the products."""
    images, heads, _, depth = query.shape
    keys, row = key.shape[2], index.literal(0)

    def shared(of: Operand, point: Point) -> list[Expr]:
        return [point[0], index.floordiv(point[1], heads // of.shape[1])]

    def over(extent: int, combine: str, term: Callable[[Expr], Expr]) -> Expr:
        position = var(extent) if extent > 1 else index.literal(0)
        return reduce(combine, [position], term(position)) if extent > 1 else term(position)

    def score(point: Point) -> Expr:
        place = [*shared(key, point), point[2]]
        product = over(depth, "sum", lambda d: apply("mul", query([*point[:2], row, d]), key([*place, d])))
        scaled = apply("mul", product, factor)
        return apply("add", scaled, mask([*point[:2], row, point[2]])) if mask else scaled

    scores = builder.map(score, [images, heads, keys])

    def weight(point: Point) -> Expr:
        peak = over(keys, "max", lambda k: scores([*point[:2], k]))
        all_hidden = make("eq", "bool", peak, const(-math.inf, "float"))  # such a row gives zeros

        def power(position: Expr) -> Expr:
            return apply("exp", apply("sub", scores([*point[:2], position]), peak))

        share = apply("div", power(point[2]), over(keys, "sum", power))
        return make("where", "float", all_hidden, const(0, "float"), share)

    weights = builder.map(weight, [images, heads, keys])
    return lambda point: over(
        keys,
        "sum",
        lambda k: apply("mul", weights([*point[:2], k]), value([*shared(value, point), k, point[3]])),
    )


@rule("_scaled_dot_product_flash_attention")
def _flash_attention(
    builder: Builder,
    result: Result,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    *,
    scale: float | None = None,
) -> Definition:
    require(not causal or query.shape[2] == key.shape[2], "causal attention that is aligned to the last key")
    return _attention(builder, result, query, key, value, dropout, causal, scale=scale)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    builder: Builder,
    result: Result,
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
) -> Definition:
    return _attention(builder, result, query, key, value, dropout, causal, attn_mask=bias, scale=scale)
