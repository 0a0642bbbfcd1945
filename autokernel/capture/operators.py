"""What kind of work a node of an ATen graph does."""

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg

WHOLE = "autokernel"  # the namespace of stand-ins for composite ATen operators: see neutral.py
_CONTRACTIONS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_COPIES = {"clone", "_to_copy", "cat", "constant_pad_nd"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}
# What torch's own tags leave out.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ELEMENTWISE = {
    "_native_batch_norm_legit_no_training",
    "_prelu_kernel",
    "_to_copy",
    "copy",
    "floor_divide",
    "gelu",
    "hardswish",
    "leaky_relu",
    "log_sigmoid_forward",
    "masked_fill",
    "rsub",
}
_LOSSES = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "mse_loss",
    "nll_loss_forward",
    "smooth_l1_loss",
}
_FUSIBLE = {
    *_COPIES,
    *_LOSSES,
    *_SOFTMAXES,
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
    "_fused_rms_norm",
    "_log_softmax",
    "_native_batch_norm_legit",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool2d",
    "avg_pool3d",
    "embedding",
    "gather",
    "glu",
    "index",
    "index_select",
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
    "native_group_norm",
    "native_layer_norm",
    "repeat",
    "rms_norm",
    "roll",
    "stack",
    "tril",
    "triu",
}


def op_name(node: Node) -> str:
    """Such as "addmm". Empty for whatever is not an operator."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def operand(node: Node, name: str) -> Any:
    """An operator's argument by its name in the schema. None if it was left out."""
    assert isinstance(node.target, OpOverload)
    names = (argument.name for argument in node.target._schema.arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def value(node: Node) -> torch.Tensor:
    """The node's fake result, or the first of several."""
    result = node.meta["val"]
    return result[0] if isinstance(result, list | tuple) else result


def insert_call(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node with its fake result. The graph's fake mode must be active."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_getitem(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or op_name(node) in _UNMARKED_VIEWS)


def base(node: Node) -> Node:
    """The node that owns the memory."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> list[Node]:
    """The nodes that read this one's memory, directly or through views."""
    return [reader for user in node.users for reader in (readers(user) if is_view(user) else [user])]


def is_custom(target: OpOverload) -> bool:
    return target.namespace not in ("aten", "prims", WHOLE)


def is_effect(node: Node) -> bool:
    if is_getitem(node):
        return is_effect(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload):
        return node.target is int  # a size that the graph returns belongs to no region either
    schema = node.target._schema
    # Nothing is known about a custom operator, and a standalone problem file could not call it.
    if schema.is_mutable or not schema.returns or is_custom(node.target):
        return True
    if is_attention(node):
        return bool(operand(node, "dropout_p"))
    return torch.Tag.nondeterministic_seeded in node.target.tags


def is_attention(node: Node) -> bool:
    return op_name(node).lstrip("_").startswith("scaled_dot_product")


def is_anchor(node: Node) -> bool:
    return op_name(node) in _CONTRACTIONS or is_attention(node)


def is_batched_matmul(node: Node) -> bool:
    return op_name(node) in ("bmm", "baddbmm")


def is_softmax(node: Node) -> bool:
    return op_name(node) in _SOFTMAXES


def is_copy(node: Node) -> bool:
    return op_name(node) in _COPIES


def is_elementwise(node: Node) -> bool:
    return op_name(node) in _ELEMENTWISE or _has_tag(node, torch.Tag.pointwise)


def is_fusible(node: Node) -> bool:
    return op_name(node) in _FUSIBLE or is_elementwise(node) or _has_tag(node, torch.Tag.reduction)


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags
