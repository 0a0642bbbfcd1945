"""What the search intends and remembers, as a session stores it."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from autokernel.core.evaluation import Backend
from autokernel.core.knob import Choices, Concern
from autokernel.core.record import Record

Gain = Annotated[float, Field(ge=-0.9, le=20)]  # 0.1 is 10% faster than the program that it starts from
Fraction = Annotated[float, Field(ge=0, le=1)]


class Move(Record):
    """One kind of change, from a playbook."""

    name: str
    text: str
    concern: Concern | None = None
    knobs: tuple[str, ...] = ()  # the generator's knobs that make it


class Aim(Record):
    """What a policy wants of one candidate, and where the result belongs."""

    intention: str | None = None
    move: str | None = None  # its name
    knobs: tuple[str, ...] = ()  # the built-in coder changes these before any other
    hints: tuple[str, ...] = ()
    guidance: int | None = None
    island: int | None = None
    node: str | None = None  # of the tree
    under: str | None = None  # that node's parent


class Insert(Record):
    edit: Literal["insert"] = "insert"
    under: str
    intention: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=400)]
    gain: Gain
    difficulty: Fraction
    confidence: Fraction


class Update(Record):
    edit: Literal["update"] = "update"
    node: str
    gain: Gain | None = None
    difficulty: Fraction | None = None
    confidence: Fraction | None = None


class Prune(Record):
    edit: Literal["prune"] = "prune"
    node: str


Edit = Annotated[Insert | Update | Prune, Field(discriminator="edit")]


class Winner(Record):
    """The best kernel of an earlier session. Of a region that is only similar, just its choices."""

    backend: Backend
    source: str | None = None  # a digest in a session, and the text itself in the library
    choices: Choices | None = None
    speedup: float


class Recollection(Record):
    winner: Winner | None = None
    lessons: tuple[str, ...] = ()
    stale: dict[str, int] = Field(default_factory=dict)  # by pair: the tries that failed to beat the winner


class Intention(Record):
    """One node of a tree of intentions, as the planner and the user see it."""

    id: str
    under: str | None
    intention: str
    gain: float
    difficulty: float
    confidence: float
    attempts: int
    visits: int
    pruned: bool
    candidate: int | None  # the best correct one that implements it
    speedup: float | None
