"""The order in which the built-in coder tries the generator's choices."""

import itertools
import random
from collections.abc import Iterator, Sequence

from autokernel.agents.roles import Brief
from autokernel.core.knob import Choices, Concern, Knob

_CROSS_CHANCE = 0.2
_DOUBLE_CHANCE = 0.15
_CONCERN_WEIGHT = 4
_SWEEP_LIMIT = 512


def proposals(knobs: Sequence[Knob], brief: Brief) -> Iterator[Choices]:
    """A value for every knob, the most promising set first. There are repeats: the caller skips them."""
    draw = random.Random(brief.seed)
    yield _complete(knobs, None)

    parent = _complete(knobs, brief.parent.choices if brief.parent else None)
    concern = brief.parent.advice.concern if brief.parent and brief.parent.advice else None
    moves = _moves(knobs, parent, concern, draw)
    mates = [_complete(knobs, other.choices) for other in brief.inspirations if other.choices is not None]
    if mates and draw.random() < _CROSS_CHANCE:
        mate = draw.choice(mates)
        yield {name: draw.choice((value, mate[name])) for name, value in parent.items()}
    if len(moves) > 1 and draw.random() < _DOUBLE_CHANCE:
        yield parent | moves[1] | moves[0]
    yield from (parent | move for move in moves)

    for attempt in sorted(brief.tried, key=lambda attempt: attempt.milliseconds):
        other = _complete(knobs, attempt.choices)
        yield from (other | move for move in _moves(knobs, other, concern, draw))

    # What is left changes the source only through several knobs at once. A large space has too many
    # equal sources to print them all.
    for values in itertools.islice(itertools.product(*(knob.values for knob in knobs)), _SWEEP_LIMIT):
        yield {knob.name: value for knob, value in zip(knobs, values, strict=True)}


def _complete(knobs: Sequence[Knob], choices: Choices | None) -> Choices:
    """Defaults stand in for what is missing, and for what an older generator offered."""
    given = choices or {}
    return {
        knob.name: given[knob.name] if given.get(knob.name) in knob.values else knob.values[0]
        for knob in knobs
    }


def _moves(
    knobs: Sequence[Knob], start: Choices, concern: Concern | None, draw: random.Random
) -> list[Choices]:
    """Every change of one knob, shuffled so that the named concern and early values tend to lead."""
    arrivals = []
    for knob in knobs:
        weight = _CONCERN_WEIGHT if knob.concern == concern else 1
        others = (value for value in knob.values if value != start[knob.name])
        for rank, value in enumerate(others, start=1):
            arrivals.append((draw.expovariate(weight / rank), knob.name, value))
    return [{name: value} for _, name, value in sorted(arrivals)]
