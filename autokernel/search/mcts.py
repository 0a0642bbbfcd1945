"""Monte Carlo tree search over intentions. One candidate and its measurement stand in for a rollout."""

import math
import random
from collections import Counter
from collections.abc import Sequence

from autokernel.core.events import Pair, Proposed
from autokernel.core.plan import Aim, Edit, Insert, Intention, Move
from autokernel.search.candidate import Candidate
from autokernel.search.policy import Ground, Lineage, Policy
from autokernel.search.tree import DEEPEST, ROOT, Node, Tree

_EXPLORATION = 0.05
_SHARPNESS = 8  # a kernel 9% faster than the best is worth 2/3, and the best 1/2
_WIDENING = 0.5  # a node visited n times has about n ** this children
_DOUBT = 0.5  # of the confidence is left after an attempt that did not pay
_LEAST_CONFIDENCE = 0.1
_MOST_ATTEMPTS = 5
_MOST_INSERTS = 3  # in one revision


class Mcts(Policy):
    """UCT with predictions as priors. A move of the playbook becomes a node when it is first chosen."""

    plans = True

    def __init__(self, ground: Ground, pair: Pair) -> None:
        super().__init__(ground, pair)
        self.tree = Tree()
        self.programs: dict[str, Candidate] = {}  # the best of each node

    def opened(self, request: Proposed) -> None:
        aim = request.aim
        if aim.node and aim.node not in self.tree and aim.under and aim.under in self.tree:
            move = next((move for move in self.moves if move.name == aim.move), None)
            node = self._predict(move, self.programs.get(aim.under)) if move else Node(aim.intention or "")
            self.tree.add(aim.node, aim.under, node)

    def record(self, candidate: Candidate) -> None:
        super().record(candidate)
        name = self._node_of(candidate)
        node, holder, above = self.tree[name], self.programs.get(name), self.tree.parent(name)
        if not candidate.rejected and (holder is None or candidate.fitness > holder.fitness):
            self.programs[name], node.implemented = candidate, True
        attempt = candidate.request.task not in ("repair", "tune")
        node.attempts += attempt
        if above and attempt and not self._pays(name, above):
            node.confidence *= _DOUBT
        for step in self.tree.path(name):
            self.tree[step].visits += attempt
            self.tree[step].best = max(self.tree[step].best, candidate.fitness)

    def revise(self, number: int, edits: Sequence[Edit]) -> bool:
        inserts, changed = 0, False
        for edit in edits:
            if inserts < _MOST_INSERTS or not isinstance(edit, Insert):
                applied = self.tree.apply(edit, f"p{number}.{inserts + 1}")
                inserts += applied and isinstance(edit, Insert)
                changed |= applied
        return changed

    def propose(self, number: int, draw: random.Random) -> Lineage:
        waiting = Counter(request.aim.node for request in self.pending if request.aim.node in self.tree)
        busy = Counter(step for name in waiting.elements() for step in self.tree.path(name))
        name = ROOT
        for _ in range(DEEPEST):
            options = self._options(name, waiting, busy) if name in self.programs else []
            if not options:
                break
            _, child, node, descends = max(options, key=lambda option: option[0] + 0.002 * draw.random())
            if not descends:
                knobs = next((move.knobs for move in self.moves if move.name == node.move), ())
                aim = Aim(
                    intention=node.intention,
                    move=node.move,
                    knobs=knobs,
                    node=child or f"n{number}",
                    under=name,
                )
                return Lineage(self.programs[name].number, aim=aim)
            name = child
        program = self.programs.get(name)
        return Lineage(program.number if program else None, aim=Aim(node=name))

    def outline(self) -> list[Intention]:
        return [
            Intention(
                id=name,
                under=self.tree.parent(name),
                candidate=program.number if program else None,
                speedup=program.speedup if program else None,
                **{
                    key: value
                    for key, value in vars(self.tree[name]).items()
                    if key in Intention.model_fields
                },
            )
            for name, program in ((name, self.programs.get(name)) for name in self.tree.walk())
        ]

    def _options(
        self, name: str, waiting: Counter[str | None], busy: Counter[str]
    ) -> list[tuple[float, str, Node, bool]]:
        """Score, child ("" if it is new), its node, and whether to descend into it or to attempt it."""
        base, visits = self.programs[name], self.tree[name].visits + busy[name]
        children = {child: self.tree[child] for child in self.tree.children(name)}
        moves = {move.name: move for move in self.moves}

        def score(value: float, node: Node, own_visits: int) -> float:
            prior = max(node.confidence, _LEAST_CONFIDENCE) * (1 - node.difficulty / 2)
            return value + _EXPLORATION * prior * math.sqrt(visits) / (1 + own_visits)

        def attempt(child: str, node: Node) -> tuple[float, str, Node, bool]:
            move = moves.get(node.move or "")
            gain = self._predict(move, base).gain if move and move.knobs else node.gain
            hoped = 1 + gain * node.confidence * _DOUBT ** waiting[child]
            return (
                score(self._value(base.fitness, hoped), node, node.attempts + waiting[child]),
                child,
                node,
                False,
            )

        tried, untried = [], []
        for child, node in children.items():
            attempts = node.attempts + waiting[child]
            if node.pruned:
                continue
            if node.implemented:  # even if it is slower: a plan may cross a valley
                tried.append(
                    (score(self._value(node.best), node, node.visits + busy[child]), child, node, True)
                )
            if not attempts:
                untried.append(attempt(child, node))
            elif (
                not self._pays(child, name)
                and node.confidence >= _LEAST_CONFIDENCE
                and attempts < _MOST_ATTEMPTS
            ):
                tried.append(attempt(child, node))
        width = sum(bool(node.attempts + waiting[child]) for child, node in children.items())
        if width <= visits**_WIDENING or not any(node.best > base.fitness for node in children.values()):
            made = {node.move for node in children.values()}
            untried += [
                attempt("", self._predict(move, base)) for move in moves.values() if move.name not in made
            ]
            return tried + untried
        return tried

    def _value(self, speedup: float, hoped: float = 1.0) -> float:
        """Between 0 and 1, and free of units. Untimed programs count as equal."""
        best = self.tree[ROOT].best
        odds = (hoped * (speedup / best if best else 1)) ** _SHARPNESS
        return odds / (1 + odds)

    def _pays(self, name: str, above: str) -> bool:
        program, base = self.programs.get(name), self.programs.get(above)
        return program is not None and (base is None or not base.fitness or program.fitness > base.fitness)

    def _predict(self, move: Move, base: Candidate | None) -> Node:
        if move.knobs:
            return Node(move.text, self.promise(move, base), difficulty=0, move=move.name)
        return Node(move.text, self.promise(move, base), move=move.name)

    def _node_of(self, candidate: Candidate) -> str:
        """A tuned setting belongs where its source does. What no node asked for belongs to the root."""
        origin = candidate.base if candidate.request.task == "tune" and candidate.base else candidate
        aim = origin.request.aim
        if origin.request.pair != self.pair or aim.node is None or aim.node not in self.tree:
            return ROOT
        changed = candidate.changes
        if aim.under and changed and aim.knobs and not changed.keys() & set(aim.knobs):
            # The move had nothing new to offer, so the coder made another.
            self.tree[aim.node].confidence = 0
            move = next((move for move in self.moves if changed.keys() & set(move.knobs)), None)
            made = (
                child
                for child in self.tree.children(aim.under)
                if move and self.tree[child].move == move.name
            )
            name = next(made, f"m{candidate.number}")
            if name not in self.tree:
                self.tree.add(
                    name, aim.under, self._predict(move, candidate.base) if move else Node("Other knobs")
                )
            return name
        return aim.node
