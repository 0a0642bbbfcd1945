"""Fine regions: each anchor with what feeds and follows it, then clusters of the light operators."""

import networkx as nx
from torch.fx import Node

from autokernel.capture import operators as ops
from autokernel.capture.partition import Partition, consumers, producer, products

_CLUSTER_OPERATORS = 48


def fuse(partition: Partition) -> None:
    for node in partition.position:
        if ops.is_softmax(node) and (chain := _attention_chain(partition, node)):
            partition.merge(chain)
    # Last first: an operator that reads two anchors goes with the later one.
    lasts = [partition.ordered(group)[-1] for group in reversed(partition.groups())]
    anchors = [node for node in lasts if ops.is_anchor(node)]
    for anchor in anchors:
        _add_epilogue(partition, anchor)
    for anchor in anchors:
        _add_feeders(partition, anchor)
    _cluster(partition)


def _is_free(partition: Partition, node: Node) -> bool:
    return node in partition.position and len(partition.group_of[node]) == 1


def _attention_chain(partition: Partition, softmax: Node) -> list[Node] | None:
    """bmm, elementwise operators, this softmax, elementwise operators, bmm."""
    size = ops.value(softmax).numel()
    scores = nx.DiGraph()
    pending = [softmax]
    while pending:
        node = pending.pop()
        for source in map(producer, node.all_input_nodes):
            if _is_free(partition, source) and ops.value(source).numel() == size:
                if ops.is_elementwise(source) and source not in scores:
                    pending.append(source)
                scores.add_edge(source, node)
    first = max(filter(ops.is_batched_matmul, scores), key=partition.position.__getitem__, default=None)
    if first is None:
        return None
    chain = [first, *nx.descendants(scores, first)]
    node = softmax
    while len(following := [reader for reader in consumers(node) if _is_free(partition, reader)]) == 1:
        node = following[0]
        chain.append(node)
        if ops.is_batched_matmul(node):
            return chain
        if not ops.is_elementwise(node):
            break
    return None


def _add_epilogue(partition: Partition, anchor: Node) -> None:
    """Adds the longest run of elementwise operators that leaves one tensor to be stored."""
    chain, pending = [anchor], set(consumers(anchor))
    while pending := {node for node in pending if _is_free(partition, node)}:
        node = partition.ordered(pending)[0]
        pending.remove(node)
        if len(chain) < _CLUSTER_OPERATORS and _continues(chain, node):
            chain.append(node)
            pending.update(consumers(node))
    while len(chain) > 1:
        closed = all(reader in chain for member in chain[:-1] for reader in consumers(member))
        if closed and partition.merge(chain):
            return
        chain.pop()


def _continues(chain: list[Node], node: Node) -> bool:
    anchor = chain[0]
    # After a projection, a change of layout is cheaper as a strided read in whatever comes next.
    if ops.op_name(node) == "clone" and ops.op_name(anchor) in ("mm", "addmm"):
        return False
    touched = [*products(node), *(source for source in node.all_input_nodes if producer(source) in chain)]
    size = ops.value(anchor).numel()
    return ops.is_elementwise(node) and all(ops.value(tensor).numel() == size for tensor in touched)


def _add_feeders(partition: Partition, anchor: Node) -> None:
    pending = [node for node in partition.ordered(partition.group_of[anchor]) if ops.is_anchor(node)]
    while pending:
        for source in map(producer, pending.pop().all_input_nodes):
            if (
                ops.is_copy(source)
                and _is_free(partition, source)
                and partition.group_of[anchor].issuperset(consumers(source))
                and partition.merge([source, anchor])
            ):
                pending.append(source)


def _cluster(partition: Partition) -> None:
    light = [node for node in partition.position if _is_free(partition, node) and ops.is_fusible(node)]
    links = nx.Graph()
    links.add_nodes_from(light)
    edges = [(node, reader) for node in light for reader in consumers(node) if reader in links]
    links.add_edges_from(edges)
    for component in nx.connected_components(links):
        if len(component) <= _CLUSTER_OPERATORS:
            partition.merge(component)
    # What could not be joined whole grows edge by edge, near neighbours first.
    for source, reader in sorted(
        edges, key=lambda edge: partition.position[edge[1]] - partition.position[edge[0]]
    ):
        if len(partition.group_of[source] | partition.group_of[reader]) <= _CLUSTER_OPERATORS:
            partition.merge([source, reader])
