"""Removes the nodes that change nothing."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as always
from torch.utils._pytree import tree_leaves

from autokernel.capture.lowering import results
from autokernel.capture.operators import base, is_effect, is_getitem, op_name, value

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
}
_WRITES = {"copy_", "index_copy_", "index_put_"}
_ALIASES = {"alias", "detach", "view", "_unsafe_view", "expand", "slice"}
_CLONES = {"clone", "lift_fresh_copy"}


def simplify(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if op_name(node) == "copy_":
            node.replace_all_uses_with(node.args[0])
        elif op_name(node) == "cat":
            _drop_empty_operands(node)
    # A result's memory stays its own, and a copy of an argument outlives a write to that argument.
    returned = returned_memory(graph)
    written = written_arguments(graph)
    seen: dict[str, fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or is_effect(node) or base(node) in returned:
            continue
        if _repeats_its_operand(node) and base(node.args[0]) not in written:
            node.replace_all_uses_with(node.args[0])
        elif not any(is_getitem(user) and user in returned for user in node.users):
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
    for node in reversed(graph.nodes):
        needed = is_effect(node) and op_name(node) != "_assert_tensor_metadata"
        if node.op == "call_function" and not node.users and not needed:
            graph.erase_node(node)


def returned_memory(graph: fx.Graph) -> set[fx.Node]:
    return {base(result) for result in results(graph) if result is not None}


def written_arguments(graph: fx.Graph) -> set[fx.Node]:
    return {base(node.args[0]) for node in graph.nodes if op_name(node) in _WRITES}


def write_in_place(graph: fx.Graph) -> None:
    """A few rows go straight into a key-value cache, where tracing copies all of it there and back."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        argument, updated = write.args[:2]
        if (
            updated.target in _IN_PLACE
            and updated.args[0] is argument
            and set(argument.users) == {updated, write}
            and argument not in tree_leaves(updated.args[1:])
            and updated not in returned_memory(graph)
            and same_layout(value(updated), value(argument))
        ):
            updated.target = _IN_PLACE[updated.target]
            graph.erase_node(write)


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dim() == second.dim() and all(
        always(size == same) and (always(size <= 1) or always(one == other))
        for size, same, one, other in zip(
            first.shape, second.shape, first.stride(), second.stride(), strict=True
        )
    )


def _repeats_its_operand(node: fx.Node) -> bool:
    if op_name(node) not in _ALIASES | _CLONES:
        return False
    result, source = value(node), value(node.all_input_nodes[0])
    return (
        same_layout(result, source)
        and result.dtype == source.dtype
        and always(result.storage_offset() == source.storage_offset())
    )


def _drop_empty_operands(node: fx.Node) -> None:
    """An empty key-value cache is concatenated like this."""
    operands: list[fx.Node] = node.args[0]  # type: ignore[assignment]
    kept = [part for part in operands if value(part).numel() or value(part).dtype != value(node).dtype]
    if value(node).numel():
        node.update_arg(0, kept)
