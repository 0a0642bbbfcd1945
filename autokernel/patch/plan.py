"""One captured graph as a readable program: calls of the chosen kernels, and ATen for the rest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from autokernel.core.graph import Graph, Occurrence, Statement
from autokernel.patch.render import render


@dataclass(frozen=True)
class _Function:
    name: str
    reads: list[str]
    statements: list[Statement]
    writes: list[str]

    @property
    def can_fuse(self) -> bool:
        """Whether Inductor has something to gain, and no random draw or write to an input to change."""
        kinds = [statement.kind for statement in self.statements]
        return kinds.count("compute") > 1 and "effect" not in kinds


def graph_module(
    graph: Graph, kernels: Mapping[Occurrence, str], inductor: bool, replay: bool, on_gpu: bool
) -> str:
    """The text of graph_<fingerprint>.py. `kernels` names a module for each replaced occurrence.

    With `inductor`, what no kernel covers is compiled instead of run operator by operator.
    With `replay`, the whole program becomes a CUDA graph.
    """
    statements = _Statements(graph)
    results = list(dict.fromkeys(name for name in graph.outputs if name))
    units = _in_order(statements, kernels)

    def sort(unit: Occurrence | Statement) -> object:
        """An effect would keep its neighbours from Inductor."""
        return Occurrence if isinstance(unit, Occurrence) else inductor and unit.kind

    groups = [list(group) for _, group in itertools.groupby(units, key=sort)]
    if views := [name for name in results if statements.is_view(name)]:
        groups += [[]] if isinstance(groups[-1][0], Occurrence) else []
        groups[-1] += [statements.by_name[name] for name in views]

    # Backwards, so that each step knows which of its values a later one needs.
    needed = set(results)
    steps: list[_Function | Occurrence] = []
    for position, group in reversed(list(enumerate(groups))):
        if isinstance(group[0], Occurrence):
            calls = [unit for unit in group if isinstance(unit, Occurrence)]
            steps[:0] = calls
            needed.update(name for call in calls for name in (*call.inputs, *call.weights, *call.sizes))
        else:
            function = statements.function(
                f"pytorch_step_{position}", [u for u in group if isinstance(u, Statement)], needed
            )
            steps.insert(0, function)
            needed.update(function.reads)
    constants = [statement for statement in graph.statements if statement.kind == "constant"]
    prepare = statements.function("compute_constants", constants, needed)
    needed.update(prepare.reads)
    return render(
        "graph.py",
        graph=graph,
        kernels=kernels,
        inductor=inductor and ("through_autotuned_inductor" if on_gpu else "through_inductor"),
        replay=replay,
        modules=sorted(set(kernels.values())),
        prepare=prepare if prepare.writes else None,
        functions=[step for step in steps if isinstance(step, _Function)],
        steps=steps,
        inputs=[name for name in graph.arguments if name in needed and name not in graph.weights],
        weights=[name for name in graph.weights if name in needed],
        results=results,
    )


class _Statements:
    def __init__(self, graph: Graph) -> None:
        self.by_name = {statement.name: statement for statement in graph.statements}

    def is_view(self, name: str) -> bool:
        return name in self.by_name and self.by_name[name].kind == "view"

    def with_views(self, names: Iterable[str]) -> set[str]:
        """`names`, and all that the views among them are made from."""
        found = set(names)
        return found.union(
            *(self.with_views(self.by_name[name].reads) for name in found if self.is_view(name))
        )

    def function(self, name: str, body: Sequence[Statement], needed: set[str]) -> _Function:
        own = {statement.name for statement in body}
        used = self.with_views(read for statement in body for read in statement.reads)
        statements = [
            s for s in self.by_name.values() if s.name in own or (s.name in used and s.kind == "view")
        ]
        reads = sorted(used - {statement.name for statement in statements})
        return _Function(
            name, reads, statements, [statement.name for statement in body if statement.name in needed]
        )


def _in_order(statements: _Statements, kernels: Iterable[Occurrence]) -> list[Occurrence | Statement]:
    """Kernels and leftover statements, as close to the model's own order as their inputs allow."""
    running = [
        statement for statement in statements.by_name.values() if statement.kind in ("compute", "effect")
    ]
    owner: dict[str, Occurrence | Statement] = {statement.name: statement for statement in running}
    owner |= {member: occurrence for occurrence in kernels for member in occurrence.members}
    positions = {owner[statement.name]: position for position, statement in enumerate(running)}
    order = nx.DiGraph()
    order.add_nodes_from(positions)
    for statement in running:
        sources = (owner[name] for name in statements.with_views(statement.reads) if name in owner)
        order.add_edges_from(
            (source, owner[statement.name]) for source in sources if source != owner[statement.name]
        )
    effects = [statement for statement in running if statement.kind == "effect"]
    order.add_edges_from(itertools.pairwise(effects))
    # Writes to inputs end the graph, and must wait for every reader of the old values.
    closing = list(itertools.takewhile(lambda statement: statement.kind == "effect", reversed(running)))
    if closing:
        order.add_edges_from((unit, closing[-1]) for unit in positions if unit not in closing)
    return list(nx.lexicographical_topological_sort(order, key=positions.__getitem__))
