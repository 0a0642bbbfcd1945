"""The world model: intentions and what is predicted of them. It holds no program."""

from collections.abc import Iterator
from dataclasses import dataclass

from autokernel.core.plan import Edit, Insert, Update

ROOT = "root"
DEEPEST = 12


@dataclass
class Node:
    intention: str
    gain: float = 0.05
    difficulty: float = 0.5
    confidence: float = 0.6
    move: str | None = None
    attempts: int = 0
    visits: int = 0  # attempts at it or under it
    best: float = 0.0  # the highest speedup at it or under it
    implemented: bool = False
    pruned: bool = False


class Tree:
    def __init__(self) -> None:
        import networkx  # slow to import, and other policies do without it

        self._graph = networkx.DiGraph()
        self._graph.add_node(ROOT, node=Node("The starting point", gain=0, difficulty=0, confidence=1))

    def __contains__(self, name: str | None) -> bool:
        return name in self._graph

    def __getitem__(self, name: str) -> Node:
        return self._graph.nodes[name]["node"]

    def add(self, name: str, under: str, node: Node) -> None:
        self._graph.add_node(name, node=node)
        self._graph.add_edge(under, name)

    def children(self, name: str) -> list[str]:
        return list(self._graph.successors(name))

    def parent(self, name: str) -> str | None:
        return next(self._graph.predecessors(name), None)

    def path(self, name: str | None) -> Iterator[str]:
        """From a node up to the root."""
        while name is not None:
            yield name
            name = self.parent(name)

    def walk(self, name: str = ROOT) -> Iterator[str]:
        yield name
        for child in self.children(name):
            yield from self.walk(child)

    def apply(self, edit: Edit, new_name: str) -> bool:
        """Makes an edit if it is valid. The root, and what has a correct program, cannot be pruned."""
        name = edit.under if isinstance(edit, Insert) else edit.node
        if name not in self or any(self[above].pruned for above in self.path(name)):
            return False
        if isinstance(edit, Insert):
            known = {self[child].intention.casefold() for child in self.children(name)}
            if edit.intention.casefold() in known or len(list(self.path(name))) > DEEPEST:
                return False
            self.add(new_name, name, Node(edit.intention, edit.gain, edit.difficulty, edit.confidence))
            return True
        if name == ROOT:
            return False
        if isinstance(edit, Update):
            changes = edit.model_dump(include={"gain", "difficulty", "confidence"}, exclude_none=True)
            vars(self[name]).update(changes)
            return bool(changes)
        self[name].pruned = not any(self[below].implemented for below in self.walk(name))
        return self[name].pruned
