"""Which candidates of a hotspot the next one builds on."""

import random
from collections.abc import Callable
from typing import NamedTuple, Protocol

from autokernel.core.events import Evaluated
from autokernel.search.archive import Archive, fitness

_INSPIRATIONS = 2
_GREED = 8  # an elite that is 10% slower than the best is chosen about half as often


class Lineage(NamedTuple):
    parent: int | None = None
    inspirations: tuple[int, ...] = ()


class Policy(Protocol):
    """Serves one hotspot. Does no I/O, reads no clock, and never builds on a rejected candidate."""

    def apply(self, event: Evaluated) -> None:
        """The only thing that changes its state."""

    def propose(self, draw: random.Random) -> Lineage:
        """Takes all its randomness from `draw`."""


class MapElites:
    """Builds on the elite of any cell, the faster the likelier, and shows the coder other cells' elites."""

    def __init__(self) -> None:
        self._archive = Archive()

    def apply(self, event: Evaluated) -> None:
        self._archive.offer(event.number, event.evaluation)

    def propose(self, draw: random.Random) -> Lineage:
        elites = self._archive.elites
        if not elites:
            return Lineage()
        best = fitness(elites[0].evaluation)
        weights = [(fitness(elite.evaluation) / best) ** _GREED for elite in elites] if best else None
        (parent,) = draw.choices(elites, weights)
        others = [elite.number for elite in elites if elite is not parent]
        return Lineage(parent.number, tuple(others[:_INSPIRATIONS]))


class Refine(MapElites):
    """Keep or revert: always builds on the best."""

    def propose(self, draw: random.Random) -> Lineage:
        return Lineage(next((elite.number for elite in self._archive.elites), None))


POLICIES: dict[str, Callable[[], Policy]] = {"map-elites": MapElites, "refine": Refine}
