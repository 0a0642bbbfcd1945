"""Coarse regions: from a fork of the residual stream to its join, a product and its sum, or projections."""

from collections.abc import Collection, Mapping

import networkx as nx
from torch.fx import Node

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.operators import is_anchor, is_fusible, is_view, op_name, readers, value
from autokernel.capture.partition import Group, Partition, consumers, producer

_MOST_PARTS = 8
_LEAST_SHRINKING = 4
_EXIT: Group = frozenset()


def merge_blocks(
    graph: CapturedGraph, partition: Partition, eligible: Collection[Group]
) -> list[list[Group]]:
    """Merges each block of eligible groups in `partition`, and lists the groups that it was made of."""
    dag = partition.dag.copy()
    dag.add_node(_EXIT)
    dag.add_edges_from([(group, _EXIT) for group in partition.dag if not dag.out_degree(group)])
    post_dominator = nx.immediate_dominators(dag.reverse(copy=False), _EXIT)
    forks = [
        _branches(partition, node) for node in graph.kinds if not is_view(node) and not graph.is_fixed(node)
    ]
    blocks, free = [], set(eligible)
    # In graph order, so that a block wins over the forks inside it.
    found = [_up_to_join(dag, post_dominator, branches) for branches in forks if len(branches) > 1]
    found += [{group, after} for group, after in partition.dag.edges if _shrinks(partition, group, after)]
    if graph.for_gpu:  # where a write to a cache cuts an attention block, its first half still saves launches
        found += [_projections(partition.dag, branches) for branches in forks]
    for block in found:
        operators = [node for group in block for node in group]
        if 1 < len(block) <= _MOST_PARTS and block <= free and partition.merge(operators):
            free -= block
            blocks.append(sorted(block, key=lambda group: max(map(partition.position.__getitem__, group))))
    return blocks


def _shrinks(partition: Partition, group: Group, after: Group) -> bool:
    """Whether `after` alone reads an anchor's result, and reduces it: joined, they need not store it."""
    if (
        not any(map(is_anchor, group))
        or not all(map(is_fusible, after))
        or partition.dag.out_degree(group) > 1
    ):
        return False
    stored, kept = (
        sum(value(node).numel() for node in nodes if not nodes.issuperset(consumers(node)))
        for nodes in (group, after)
    )
    return kept * _LEAST_SHRINKING <= stored


def _projections(dag: nx.DiGraph, branches: set[Group]) -> set[Group]:
    """Linear layers on one input, with the light groups that follow them and one that only feeds them."""
    layers = {group for group in branches if any(op_name(node) in ("mm", "addmm") for node in group)}
    if len(layers) < 2:
        return set()
    around = {after for layer in layers for after in dag.successors(layer)}
    around |= {
        before for before in dag.predecessors(next(iter(layers))) if set(dag.successors(before)) == layers
    }
    return layers | {group for group in around if all(map(is_fusible, group))}


def _branches(partition: Partition, node: Node) -> set[Group]:
    reading = {partition.group_of[reader] for reader in readers(node) if reader in partition.position}
    return {group for group in reading if producer(node) not in group}


def _up_to_join(dag: nx.DiGraph, post_dominator: Mapping[Group, Group], branches: set[Group]) -> set[Group]:
    """The groups from the branches to the first that all of them lead through. Empty if that is far."""
    chains = []
    for group in branches:
        chain: list[Group] = []
        while group != _EXIT and len(chain) < _MOST_PARTS:
            chain.append(group)
            group = post_dominator[group]
        chains.append(chain)
    join = next((group for group in chains[0] if all(group in chain for chain in chains)), None)
    if join is None:
        return set()
    inside = nx.restricted_view(dag, [], list(dag.out_edges(join)))
    return {group for layer in nx.bfs_layers(inside, list(branches)) for group in layer}
