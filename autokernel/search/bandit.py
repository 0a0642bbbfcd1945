"""A bandit whose arms are (cluster of kernels, strategy)."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from autokernel.core.events import Pair
from autokernel.core.plan import Aim, Move
from autokernel.search.archive import Cell, cell_of
from autokernel.search.candidate import Candidate
from autokernel.search.policy import Ground, Lineage, Policy

_CLUSTERS = 3
_EXPLORATION = 0.15
_GREED = 8  # a cluster that is 9% behind the best is worth half
_REWARD_PER_GAIN = 7


@dataclass
class _Arm:
    pulls: int = 0
    rewards: float = 0.0


class Bandit(Policy):
    """Clusters are the archive's fastest cells. They are never redrawn, so an arm's record stays true."""

    def __init__(self, ground: Ground, pair: Pair) -> None:
        super().__init__(ground, pair)
        self._arms: defaultdict[tuple[Cell | None, str], _Arm] = defaultdict(_Arm)
        self._strategies: defaultdict[str, _Arm] = defaultdict(_Arm)  # over all clusters
        self._clusters: dict[int, Cell | None] = {}  # of the candidates that were elites
        self._pulls = 0

    def record(self, candidate: Candidate) -> None:
        request = candidate.request
        if request.pair == self.pair and request.aim.move and candidate.base:
            # The reward is for beating the best, or else mending a slow parent would pay as well.
            best, pull = self.archive.best, request.task == "write"
            gain = (
                math.log(candidate.fitness / best.fitness)
                if best and best.fitness and candidate.fitness
                else 0
            )
            reward = min(1.0, max(0.0, _REWARD_PER_GAIN * gain))
            for arm in (
                self._arms[cell_of(candidate.base), request.aim.move],
                self._strategies[request.aim.move],
            ):
                arm.pulls += pull
                arm.rewards += reward
            self._pulls += pull
        if self.archive.offer(candidate):
            self._clusters[candidate.number] = cell_of(candidate)

    def propose(self, number: int, draw: random.Random) -> Lineage:
        elites = self.archive.ranked[:_CLUSTERS]
        if not elites or not self.moves:
            return Lineage(elites[0].number if elites else None)
        waiting = Counter((self._clusters.get(r.parent or 0), r.aim.move) for r in self.pending)
        spread = math.log(2 + self._pulls + waiting.total())

        def bound(arm: tuple[Candidate, Move]) -> float:
            elite, move = arm
            key = self._clusters[elite.number], move.name
            own, anywhere = self._arms.get(key, _Arm()), self._strategies.get(move.name, _Arm())
            # A new arm starts from what is predicted of its strategy, and from its record in other clusters.
            predicted = min(1.0, max(0.0, _REWARD_PER_GAIN * self.promise(move, elite)))
            prior = (predicted + anywhere.rewards - own.rewards) / (1 + anywhere.pulls - own.pulls)
            pulls = 1 + own.pulls + waiting[key]
            standing = (elite.fitness / elites[0].fitness) ** _GREED if elites[0].fitness else 1
            hope = (prior + own.rewards) / pulls + _EXPLORATION * math.sqrt(spread / pulls)
            return standing * hope + 0.002 * draw.random()

        elite, move = max(((elite, move) for elite in elites for move in self._unmasked(elite)), key=bound)
        return Lineage(elite.number, aim=Aim(intention=move.text, move=move.name, knobs=move.knobs))

    def _unmasked(self, elite: Candidate) -> list[Move]:
        """Nothing is gained by feeding a resource that is already saturated. Some strategy always remains."""
        full = self.ground.saturated(elite)
        return [move for move in self.moves if move.concern not in full] or self.moves
