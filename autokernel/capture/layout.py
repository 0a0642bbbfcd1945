"""Puts the activations of convolutions in channels-last order, which their kernels want."""

import copy
from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as always

from autokernel.capture.lowering import results
from autokernel.capture.operators import base, evaluate, insert_call, is_anchor, op_name, operand, value
from autokernel.capture.simplify import returned_memory, same_layout, simplify

aten = torch.ops.aten

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHANNEL_NORMS = ("_native_batch_norm_legit_no_training", "native_group_norm")
_MIN_LINE_CHANNELS = 32  # with fewer, a 1-D convolution runs better along its pixels


def channels_last(original: fx.Graph, for_gpu: bool) -> fx.Graph | None:
    """A copy in the new layout. None if nothing would gain, or if the change could be seen."""
    returned = [result for result in results(original) if result is not None]
    if (
        not any(map(_wants_channels_last, original.nodes))
        # On a CPU, a lone convolution turns its result in registers, and what follows runs along the pixels.
        or (not for_gpu and sum(map(is_anchor, original.nodes)) == 1)
        or any(op_name(node).startswith("as_strided") for node in original.nodes)
        or len(returned_memory(original)) < len(returned)
    ):
        return None
    graph = copy.deepcopy(original)
    with value(next(filter(_wants_channels_last, graph.nodes))).fake_mode:  # type: ignore[attr-defined]
        for node in list(graph.nodes):
            if _wants_channels_last(node) and value(node).dim() == 3:
                _lift_convolution(node)
        for node in list(graph.nodes):
            if node.op == "call_function" and node.all_input_nodes:
                _propagate(node)
        for result, traced in zip(results(graph), results(original), strict=True):
            if result is None or same_layout(value(result), value(traced)):
                continue
            if base(result).op == "placeholder":
                return None
            _restore(graph.output_node(), result, value(traced))
    simplify(graph)
    return graph


def copying_for_group_norms(original: fx.Graph) -> fx.Graph | None:
    """A copy in which each group norm reads a copy in the traced layout. None if there is no group norm.

    With a batch of one, the real stride of the batch axis can differ from the traced one. ATen then takes a
    channels-last tensor for neither layout, and only `group_norm`, not `native_group_norm`, mends that.
    """
    if not original.find_nodes(op="call_function", target=aten.native_group_norm.default):
        return None
    graph = copy.deepcopy(original)
    for node in graph.find_nodes(op="call_function", target=aten.native_group_norm.default):
        source = node.all_input_nodes[0]
        with value(source).fake_mode:  # type: ignore[attr-defined]
            _read_copy(node, source, _format_of(value(source)) or torch.contiguous_format)
    return graph


def returning_like(original: fx.Graph, real: Sequence[object]) -> fx.Graph | None:
    """A copy whose results lie in memory as the `real` ones do, which a trace can get wrong.

    None if a copy of a result could be told from it.
    """
    graph = copy.deepcopy(original)
    returned = [(ours, theirs) for ours, theirs in zip(results(graph), real, strict=True) if ours is not None]
    own = [
        (ours, theirs)
        for ours, theirs in returned
        if isinstance(theirs, torch.Tensor) and base(ours).op != "placeholder"
    ]
    if not own or len(returned_memory(graph)) < len(returned):
        return None
    with value(own[0][0]).fake_mode:  # type: ignore[attr-defined]
        for ours, theirs in own:
            _restore(graph.output_node(), ours, theirs)
    return graph


def _format_of(tensor: torch.Tensor) -> torch.memory_format | None:
    formats = torch.contiguous_format, _FORMATS.get(tensor.dim())
    return next((each for each in formats if each and tensor.is_contiguous(memory_format=each)), None)


def _wants_channels_last(node: fx.Node) -> bool:
    return op_name(node) == "convolution" and (
        value(node).dim() in _FORMATS or always(value(node).shape[1] >= _MIN_LINE_CHANNELS)
    )


def _lift_convolution(node: fx.Node) -> None:
    """ATen makes a 1-D convolution channels-first, but keeps the layout of an image that is one line high."""
    source, weight = operand(node, "input"), operand(node, "weight")

    def as_image(line: object) -> fx.Node:
        return insert_call(node, aten.unsqueeze.default, line, 2)

    if op_name(source) == "constant_pad_nd" and len(source.users) == 1 and len(operand(source, "pad")) == 2:
        image = insert_call(node, source.target, as_image(source.args[0]), *source.args[1:], **source.kwargs)
        image.meta = source.meta | {"val": value(image)}
    else:
        image = as_image(source)
    down = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    node.args = image, as_image(weight), *node.args[2:]
    for position, argument in enumerate(aten.convolution.default._schema.arguments):
        if argument.name in down:
            node.update_arg(position, [down[argument.name], *operand(node, argument.name)])
    _hand_on_as_a_line(node)


def _lift_norm(norm: fx.Node) -> None:
    """On a line, it would put the channels first again."""
    norm.update_arg(0, insert_call(norm, aten.unsqueeze.default, norm.args[0], 2))
    evaluate(norm)
    for result in norm.users:
        if result.args[1] == 0:
            _hand_on_as_a_line(result)


def _hand_on_as_a_line(image: fx.Node) -> None:
    with image.graph.inserting_after(image):
        line = image.graph.call_function(aten.squeeze.dim, (image, 2))
    image.replace_all_uses_with(line, lambda user: user is not line)
    evaluate(image)
    evaluate(line)


def _propagate(node: fx.Node) -> None:
    if op_name(node) in _CHANNEL_NORMS and _is_channels_last_line(value(node.all_input_nodes[0])):
        _lift_norm(node)
    if _wants_channels_last(node):
        for source in node.all_input_nodes:
            wanted = _FORMATS.get(value(source).dim())
            if wanted and not value(source).is_contiguous(memory_format=wanted):
                _read_copy(node, source, wanted)
    elif _refuses_its_operand(node):
        _read_copy(node, node.all_input_nodes[0], torch.contiguous_format)
    evaluate(node)


def _is_channels_last_line(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 3 and always(tensor.stride(1) == 1) and not always(tensor.stride(2) == 1)


def _refuses_its_operand(node: fx.Node) -> bool:
    if node.target is aten.native_group_norm.default:
        return _format_of(value(node.all_input_nodes[0])) is None
    return node.target in (aten.view.default, aten._unsafe_view.default) and not _can_view(node)


def _can_view(node: fx.Node) -> bool:
    source = value(node.all_input_nodes[0])
    return torch._C._is_alias_of(source, source.reshape(value(node).shape))  # type: ignore[attr-defined]


def _restore(output: fx.Node, result: fx.Node, original: torch.Tensor) -> None:
    """Returns a copy whose axes lie in memory in the original order."""
    order = list(original.dim_order())
    inverse = [order.index(axis) for axis in range(len(order))]
    permuted = insert_call(output, aten.permute.default, result, order)
    dense = insert_call(output, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    output.replace_input_with(result, insert_call(output, aten.permute.default, dense, inverse))


def _read_copy(reader: fx.Node, source: fx.Node, memory_format: torch.memory_format) -> None:
    reader.replace_input_with(
        source, insert_call(reader, aten.clone.default, source, memory_format=memory_format)
    )
