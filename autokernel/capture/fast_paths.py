"""nn.TransformerEncoderLayer runs as one opaque operator in inference. This spells it out again."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autokernel.capture.neutral import whole_attention

_PADDING_MASK = 1  # the mask_type of a (batch, keys) mask


def spell_out(dynamo_graph: fx.GraphModule, neutral: bool) -> fx.GraphModule:
    fused = torch._transformer_encoder_layer_fwd
    if not dynamo_graph.graph.find_nodes(op="call_function", target=fused):
        return dynamo_graph
    graph = copy.deepcopy(dynamo_graph.graph)
    for node in graph.find_nodes(op="call_function", target=fused):
        node.target = _encoder_layer
        node.update_kwarg("neutral", neutral)
    return fx.GraphModule(dynamo_graph, graph)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, mask_type: int | None, neutral: bool
) -> Tensor:
    if mask is None:
        return (whole_attention if neutral else F.scaled_dot_product_attention)(q, k, v)
    # As in the fused operator, any non-zero entry hides a key, and a row with no key left is NaN.
    hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
    neutral: bool = False,
) -> Tensor:
    def attend(h: Tensor) -> Tensor:
        projections = zip(qkv_weight.split(width), qkv_bias.split(width), strict=True)
        q, k, v = (F.linear(h, *pair).unflatten(-1, (heads, -1)).transpose(1, 2) for pair in projections)
        mixed = _attention(q, k, v, mask, mask_type, neutral)
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, up_weight, up_bias)
        return F.linear(F.gelu(h) if use_gelu else h.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = block(F.layer_norm(x, [width], gain, shift, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, [width], gain, shift, eps)
    return x
