"""Attention, as a Contraction with an online softmax."""

from typing import Any

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.kernels import Softmax
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    require,
    rule,
)
from autokernel.codegen.lowering.contractions import contract, pack
from autokernel.codegen.lowering.pointwise import apply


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
    key_panels = pack(builder, (batches, depth, keys), lambda b, d, k: key([*head_of(b, key), k, d]))
    value_panels = pack(builder, (batches, keys, columns), lambda b, k, c: value([*head_of(b, value), k, c]))

    def softmax(batch: Expr, row: Expr) -> Softmax:
        position = var(keys)
        product = make("hole", "float", batch, row, position, attr="product")
        score = apply("mul", product, depth**-0.5 if scale is None else scale)
        if attn_mask is not None:
            score = apply("add", score, attn_mask([*head_of(batch), row, position]))
        return Softmax(position, product, score, value_panels, causal)

    mixed = contract(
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
