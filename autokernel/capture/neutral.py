"""Makes a graph read the same whether it was traced on a CPU or on a GPU.

PyTorch picks other operators for attention, RMS norm and softmax on each device. With those evened out,
a region has one id everywhere, and candidates that were found without a GPU are found again on one.
"""

import copy
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from autokernel.capture.operators import WHOLE, insert_call, is_elementwise, op_name, value

aten = torch.ops.aten
_TELLING_OPTIONS = ("dtype", "memory_format")  # of a copy that stays on its device

# Stand-ins that tracing cannot take apart. They never run: statements call ATen's operator of that name.
_library = torch.library.Library(WHOLE, "DEF")
for _operator in (aten.scaled_dot_product_attention, aten.rms_norm):
    _library.define(str(_operator.default._schema).removeprefix("aten::"))


@torch.library.register_fake(f"{WHOLE}::scaled_dot_product_attention", lib=_library)
def _attention_result(query: Tensor, key: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
    images, heads, rows, _depth = query.shape
    return query.new_empty(images, rows, heads, values.shape[-1]).transpose(1, 2)


@torch.library.register_fake(f"{WHOLE}::rms_norm", lib=_library)
def _norm_result(source: Tensor, *_: Any, **__: Any) -> Tensor:
    return source.new_empty(source.shape)


def whole_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    usual = query.dim() == key.dim() == value.dim() == 4 and query.shape[0] == key.shape[0]
    operators = getattr(torch.ops, WHOLE) if usual and query.shape[1] >= key.shape[1] else aten
    return operators.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _rms_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    operators = getattr(torch.ops, WHOLE) if input.is_contiguous() else aten
    return operators.rms_norm(input, *args, **kwargs)


_STAND_INS = {
    torch.nn.functional.scaled_dot_product_attention: whole_attention,
    torch.nn.functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}


def keep_whole(dynamo_graph: fx.GraphModule) -> fx.GraphModule:
    """A copy in which tracing leaves alone what each device would decompose in its own way."""
    graph = copy.deepcopy(dynamo_graph.graph)
    for node in graph.nodes:
        if node.op == "call_function":
            node.target = _STAND_INS.get(node.target, node.target)
    return fx.GraphModule(dynamo_graph, graph)


def even_out(graph: fx.Graph) -> None:
    """Rewrites the forms that only a GPU's trace has."""
    for node in list(graph.nodes):
        if op_name(node) in ("_softmax", "_log_softmax") and node.args[2]:
            with value(node).fake_mode:  # type: ignore[attr-defined]
                widened = insert_call(node, aten._to_copy.default, node.args[0], dtype=torch.float32)
            node.args = (widened, node.args[1], False)
        elif is_elementwise(node) and op_name(node) not in ("_to_copy", "copy"):
            _move_scalars(node)
        elif op_name(node) == "_to_copy" and len(devices(node)) == 1:
            node.kwargs = {key: given for key, given in node.kwargs.items() if key in _TELLING_OPTIONS}


def _move_scalars(node: fx.Node) -> None:
    """PyTorch lets a scalar on the CPU stand beside a GPU's tensors. A kernel or a CUDA graph does not."""
    result = value(node)
    for source in node.all_input_nodes:
        if value(source).device != result.device:
            with result.fake_mode:  # type: ignore[attr-defined]
                moved = insert_call(node, aten._to_copy.default, source, device=result.device)
            node.replace_input_with(source, moved)


def devices(node: fx.Node) -> set[torch.device]:
    """Those of the node's operands and of its main result."""
    mains = (tree_leaves(each.meta.get("val"))[:1] for each in (node, *node.all_input_nodes))
    return {main.device for found in mains for main in found if isinstance(main, Tensor)}
