"""MAP-Elites on islands."""

import random
from collections import defaultdict
from collections.abc import Iterator

from autokernel.core.events import Pair, Proposed
from autokernel.core.plan import Aim
from autokernel.search.archive import Archive, Cell, cell_of
from autokernel.search.candidate import Candidate
from autokernel.search.policy import Ground, Lineage, Policy

ISLANDS = 2
MIGRATION = 4  # results between two migrations
_INSPIRATIONS = 2
_HINTS = 2
_GREED = 16  # an elite that is 4% slower than the best is chosen about half as often
_HOPE = 0.02  # the gain to expect of a step into a cell, before any such step is measured


class MapElites(Policy):
    """Builds on the elite of any cell of an island, the faster the likelier."""

    evolves_guidance = True

    def __init__(self, ground: Ground, pair: Pair) -> None:
        super().__init__(ground, pair)
        self.islands = [Archive(unproven=True) for _ in range(ISLANDS)]
        self._requests = self._results = 0
        self._steps: defaultdict[tuple[str, object], list[float]] = defaultdict(lambda: [_HOPE, 1])

    def opened(self, request: Proposed) -> None:
        self._requests += 1

    def record(self, candidate: Candidate) -> None:
        super().record(candidate)
        home = candidate.request.aim.island if candidate.request.pair == self.pair else None
        for island in self.islands if home is None else [self.islands[home % ISLANDS]]:
            island.offer(candidate)
        self._learn_step(candidate)
        self._results += 1
        if self._results % MIGRATION == 0:
            for position, migrant in enumerate([island.best for island in self.islands]):
                if migrant:
                    self.islands[position - 1].offer(migrant)

    def propose(self, number: int, draw: random.Random) -> Lineage:
        island = self._requests % ISLANDS
        elites = self.islands[island].ranked or self.archive.ranked
        if not elites:
            return Lineage(aim=Aim(island=island))
        best, busy = elites[0].fitness, [request.parent for request in self.pending]
        weights = [((e.fitness / best) ** _GREED if best else 1) / (1 + busy.count(e.number)) for e in elites]
        (parent,) = draw.choices(elites, weights)
        cell = cell_of(parent)
        others = [elite.number for elite in self.archive.ranked if cell_of(elite) != cell]
        hints = self._hints(cell, draw) if cell and self.pair == "llm" else ()
        return Lineage(parent.number, tuple(others[:_INSPIRATIONS]), Aim(island=island, hints=hints))

    def _learn_step(self, candidate: Candidate) -> None:
        """Credits the axes on which a candidate left its base's cell."""
        gain = candidate.gain
        if gain is None or candidate.base is None:
            return
        before, after = cell_of(candidate.base), cell_of(candidate)
        if before and after and before != after:
            for axis, old, new in zip(Cell._fields, before, after, strict=True):
                if old != new:
                    self._steps[axis, new][0] += gain
                    self._steps[axis, new][1] += 1

    def _hints(self, cell: Cell, draw: random.Random) -> tuple[str, ...]:
        """Empty cells next to `cell`, in the directions that have paid or are still untried."""
        scored = []
        for axis, value, hint in _neighbours(cell, self.ground):
            total, count = self._steps.get((axis, value), (_HOPE, 1))
            if total > 0 and cell._replace(**{axis: value}) not in self.archive.cells:  # type: ignore[arg-type]
                scored.append((total / count * draw.uniform(0.5, 1.5), hint))
        return tuple(hint for _, hint in sorted(scored, reverse=True)[:_HINTS])


def _neighbours(cell: Cell, ground: Ground) -> Iterator[tuple[str, object, str]]:
    """The cells one step away on the side that tends to be faster: axis, value and how to say it."""
    computes = ground.hotspot.bound == "compute"
    has_weights = any(place.weights for place in ground.hotspot.occurrences)
    if cell.launches > 1:
        yield "launches", cell.launches - 1, f"fewer than {2 ** (cell.launches - 1)} launches"
    if has_weights and not cell.packs_weights:
        yield "packs_weights", True, "weights that are packed once, in the order in which they are read"
    if cell.vector_bits < 128:
        yield "vector_bits", 128, "vector loads and arithmetic"
    if not cell.prefetches:
        yield "prefetches", True, "data that is fetched ahead of its use"
    if cell.backend == "cpp":
        if computes and cell.accumulators < 5:
            yield "accumulators", cell.accumulators + 1, f"{2**cell.accumulators} or more accumulators"
        return
    if cell.threads:
        yield "threads", cell.threads + (1 if cell.threads < 9 else -1), "another number of threads per block"
    if computes and not cell.tensor_cores:
        yield "tensor_cores", True, "tensor cores, where the precision allows them"
    if computes and not cell.shared_memory:
        yield "shared_memory", 1, "tiles that are reused from shared memory"
    if not computes and not cell.shuffles:
        yield "shuffles", True, "reductions within a warp"
