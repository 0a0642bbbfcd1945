"""What every policy is, and what it may look at."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autokernel.core.events import Pair, Proposed
from autokernel.core.knob import Concern, Knob
from autokernel.core.measurement import Counters
from autokernel.core.plan import Aim, Edit, Intention, Move
from autokernel.core.profile import Ceilings, Hotspot
from autokernel.core.saturation import saturated
from autokernel.search.archive import Archive
from autokernel.search.candidate import Candidate
from autokernel.search.effects import Effects

_FIRST_GAIN, _PER_RANK = 0.15, 0.9  # of a playbook's moves, before any is measured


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
    counters: dict[str, Counters] = field(default_factory=dict)  # by source

    def saturated(self, candidate: Candidate) -> frozenset[Concern]:
        timing = candidate.timing
        if timing is None:
            return frozenset()
        return saturated(self.hotspot, self.ceilings, timing, self.counters.get(candidate.draft.source))


class Policy:
    """Serves one pair on one ground. Does no I/O, reads no clock, and builds on nothing that failed."""

    learns = True  # whether the built-in coder may use measured effects to choose values
    evolves_guidance = False
    plans = False  # whether an LLM's planner revises it

    def __init__(self, ground: Ground, pair: Pair) -> None:
        self.ground = ground
        self.pair = pair
        self.archive = Archive(unproven=True)

    def opened(self, request: Proposed) -> None:
        """Hears of each request that it proposed, once that is logged."""

    def record(self, candidate: Candidate) -> None:
        """Hears of each candidate that its pair can build on, whoever proposed it."""
        self.archive.offer(candidate)

    def propose(self, number: int, draw: random.Random) -> Lineage:
        """Changes no state, and takes all its randomness from `draw`."""
        raise NotImplementedError

    def revise(self, number: int, edits: Sequence[Edit]) -> bool:
        """Makes the planner's valid edits, and tells whether there were any."""
        return False

    def outline(self) -> list[Intention]:
        """Its tree if it has one, each node before those under it."""
        return []

    def promise(self, move: Move, base: Candidate | None) -> float:
        """The gain to hope for: from measured effects where knobs make the move, or else from its rank."""
        choices = (base and base.draft.choices) or {}
        knobs = [knob for knob in self.ground.knobs or () if knob.name in move.knobs]
        if knobs:
            return max(self.ground.effects.promise(knob, choices.get(knob.name)) for knob in knobs)
        return _FIRST_GAIN * _PER_RANK ** self.moves.index(move)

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
        return Lineage(self.archive.best.number if self.archive.best else None)
