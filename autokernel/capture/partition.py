"""Groups of operators that can each be replaced by one call, all at the same time."""

from collections.abc import Collection

import networkx as nx
from torch.fx import Node

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.operators import base, is_getitem, readers

Group = frozenset[Node]


def producer(node: Node) -> Node:
    """The operator whose result this is, or is a view of."""
    owner = base(node)
    return owner.all_input_nodes[0] if is_getitem(owner) else owner


def products(operator: Node) -> list[Node]:
    """The tensors that an operator gives."""
    return [user for user in operator.users if is_getitem(user)] or [operator]


def consumers(operator: Node) -> list[Node]:
    return [reader for product in products(operator) for reader in readers(product)]


class Partition:
    """Starts with one group per compute operator. `dag` links the groups, and never gets a cycle."""

    def __init__(self, graph: CapturedGraph) -> None:
        self.position: dict[Node, int] = {}
        self._effects_before: dict[Node, int] = {}
        effects = 0
        for node, kind in graph.kinds.items():
            effects += kind == "effect"
            if kind == "compute" and not is_getitem(node):
                self.position[node] = len(self.position)
                self._effects_before[node] = effects
        self.group_of = {node: frozenset([node]) for node in self.position}
        self.dag = nx.DiGraph()
        self.dag.add_nodes_from(self.group_of.values())
        self.dag.add_edges_from(
            (group, self.group_of[reader])
            for node, group in self.group_of.items()
            for reader in consumers(node)
            if reader in self.position
        )

    def groups(self) -> list[Group]:
        """In the order of their first operators."""
        return list(dict.fromkeys(self.group_of.values()))

    def ordered(self, nodes: Collection[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def merge(self, nodes: Collection[Node]) -> bool:
        """Joins the groups of `nodes`, unless an effect or another group has to run between them."""
        parts = {self.group_of[node] for node in nodes}
        if len(parts) == 1:
            return True
        if len({self._effects_before[node] for node in nodes}) > 1:
            return False
        before = {other for part in parts for other in self.dag.predecessors(part)} - parts
        after = {other for part in parts for other in self.dag.successors(part)} - parts
        if before and any(before.intersection(layer) for layer in nx.bfs_layers(self.dag, list(after))):
            return False
        union = frozenset().union(*parts)
        self.dag.remove_nodes_from(parts)
        self.dag.add_node(union)
        self.dag.add_edges_from([(other, union) for other in before] + [(union, other) for other in after])
        self.group_of.update(dict.fromkeys(union, union))
        return True
