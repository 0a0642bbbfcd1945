"""The order in which the built-in coder tries the generator's choices."""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from autokernel.agents.roles import Brief
from autokernel.core.knob import DIRECT, Choices, Concern, Knob

_CONCERN_WEIGHT = 4
_CONCERN_BONUS = 1.2
_DOUBLES = 24
_CROSSES = 6  # with each inspiration
_SWEEP_LIMIT = 512


class Steering(NamedTuple):
    """What the search tells the built-in coder, beside the brief."""

    knobs: Collection[str] = ()  # to change before any other
    priors: Mapping[tuple[str, str], float] | None = None  # each value's effect. None: do not predict
    pending: Sequence[Choices] = ()  # of the drafts that await their evaluation
    sources: Collection[str] = ()  # their digests
    start: Choices | None = None  # to try before all else


def proposals(knobs: Sequence[Knob], brief: Brief, steering: Steering) -> Iterator[Choices]:
    """A value for every knob, the most promising set first. There are repeats: the caller skips them."""
    draw = random.Random(brief.seed)
    if steering.start is not None:
        yield complete(knobs, steering.start)
    yield complete(knobs, None)
    if brief.tried and all(
        attempt.evaluation.rejected for attempt in brief.tried if attempt.choices is not None
    ):
        yield complete(knobs, {knob.name: DIRECT for knob in knobs})  # the default may round too coarsely

    parent = complete(knobs, brief.parent.choices if brief.parent else None)
    concern = brief.parent.advice.concern if brief.parent and brief.parent.advice else None
    if aimed := [knob for knob in knobs if knob.name in steering.knobs]:
        yield from _children(knobs, aimed, parent, concern, brief, steering, draw)
    yield from _children(knobs, knobs, parent, concern, brief, steering, draw)

    others = [attempt.choices for attempt in sorted(brief.tried, key=lambda attempt: attempt.milliseconds)]
    for choices in (*others, *steering.pending):
        other = complete(knobs, choices)
        yield from (other | move for move in _moves(knobs, other, concern, draw))

    # What is left changes the source only through several knobs at once. A large space has too many
    # equal sources to print them all.
    for values in itertools.islice(itertools.product(*(knob.values for knob in knobs)), _SWEEP_LIMIT):
        yield {knob.name: value for knob, value in zip(knobs, values, strict=True)}


def complete(knobs: Sequence[Knob], choices: Choices | None) -> Choices:
    """Defaults stand in for what is missing, and for what an older generator offered."""
    given = choices or {}
    return {
        knob.name: given[knob.name] if given.get(knob.name) in knob.values else knob.values[0]
        for knob in knobs
    }


def _children(
    knobs: Sequence[Knob],
    changing: Sequence[Knob],
    parent: Choices,
    concern: Concern | None,
    brief: Brief,
    steering: Steering,
    draw: random.Random,
) -> list[Choices]:
    """Changes of one knob. With measurements, also changes of two and crosses with other elites."""
    moves = _moves(changing, parent, concern, draw)
    children = [parent | move for move in moves]
    measured = [
        (complete(knobs, attempt.choices), timing.standing if timing else 0.0)
        for attempt in brief.tried
        if attempt.choices is not None
        and ((timing := attempt.evaluation.timing) or attempt.evaluation.rejected)
    ]
    if steering.priors is None or not moves or not any(speedup for _, speedup in measured):
        return children
    from autokernel.agents.surrogate import expected_gains  # imports numpy

    children += [parent | draw.choice(moves) | draw.choice(moves) for _ in range(_DOUBLES)]
    for mate in (complete(knobs, other.choices) for other in brief.inspirations if other.choices is not None):
        for _ in range(_CROSSES):
            children.append({name: draw.choice((value, mate[name])) for name, value in parent.items()})
    pending = [complete(knobs, choices) for choices in steering.pending]
    gains = expected_gains(knobs, steering.priors, measured, pending, children)
    named = [knob.name for knob in knobs if knob.concern == concern]

    def promise(position: int) -> float:
        heeds = any(children[position][name] != parent[name] for name in named)
        return round(gains[position] * (_CONCERN_BONUS if heeds else 1), 9)

    return [children[position] for position in sorted(range(len(children)), key=promise, reverse=True)]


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
