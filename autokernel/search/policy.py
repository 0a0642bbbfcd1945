"""What every policy is, and what it may look at."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from autokernel.core.events import Pair, Proposed
from autokernel.core.knob import Knob
from autokernel.core.plan import Aim, Move
from autokernel.core.profile import Ceilings, Hotspot
from autokernel.search.archive import Archive
from autokernel.search.candidate import Candidate
from autokernel.search.effects import Effects


class Lineage(NamedTuple):
    parent: int | None = None
    inspirations: tuple[int, ...] = ()
    aim: Aim = Aim()


@dataclass
class Ground:
    """What is known about one hotspot with one back end."""

    hotspot: Hotspot
    ceilings: Ceilings
    effects: Effects
    knobs: tuple[Knob, ...] | None = None  # None until the generator has written a candidate
    moves: tuple[Move, ...] | None = None  # None until any coder has
    open: dict[int, Proposed] = field(default_factory=dict)


class Policy:
    """Serves one pair on one ground. Does no I/O, reads no clock, and builds only on correct candidates."""

    learns = True  # whether the built-in coder may use measured effects to choose values
    evolves_guidance = False

    def __init__(self, ground: Ground, pair: Pair) -> None:
        self.ground = ground
        self.pair = pair
        self.archive = Archive()

    def opened(self, request: Proposed) -> None:
        """Hears of each request that it proposed, once that is logged."""

    def record(self, candidate: Candidate) -> None:
        """Hears of each candidate that its pair can build on, whoever proposed it."""
        self.archive.offer(candidate)

    def propose(self, number: int, draw: random.Random) -> Lineage:
        """Changes no state, and takes all its randomness from `draw`."""
        raise NotImplementedError

    @property
    def pending(self) -> list[Proposed]:
        """Its open requests, which count as visits."""
        return [request for request in self.ground.open.values() if request.pair == self.pair]

    @property
    def moves(self) -> list[Move]:
        """Those that its pair can make."""
        return [move for move in self.ground.moves or () if bool(move.knobs) == (self.pair == "builtin")]


class Refine(Policy):
    """Keep or revert: always builds on the best."""

    learns = False

    def propose(self, number: int, draw: random.Random) -> Lineage:
        return Lineage(self.archive.best and self.archive.best.number)
