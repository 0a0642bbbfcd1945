"""The two roles of the search, and what they are told. Imports no torch."""

import math
from typing import Protocol

from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Backend, Evaluation
from autokernel.core.knob import Choices
from autokernel.core.profile import Ceilings, Hardware, Hotspot
from autokernel.core.record import Record


class Draft(Record):
    source: str
    choices: Choices | None = None  # None unless the generator wrote it


class Attempt(Record):
    """A candidate that the harness has seen."""

    source: str
    choices: Choices | None = None
    evaluation: Evaluation
    advice: Advice | None = None

    @property
    def milliseconds(self) -> float:
        """Its time per call, infinite if it was not timed."""
        return self.evaluation.timing.candidate_ms if self.evaluation.timing else math.inf


class Brief(Record):
    """A request for one more candidate."""

    hotspot: Hotspot
    hardware: Hardware
    ceilings: Ceilings
    backend: Backend
    parent: Attempt | None = None
    inspirations: tuple[Attempt, ...] = ()
    tried: tuple[Attempt, ...] = ()  # every attempt at this hotspot, oldest first
    seed: int = 0


class Coder(Protocol):
    def write(self, brief: Brief) -> Draft | None:
        """The next candidate, or None if there is nothing new to try. May raise UnsupportedError."""


class Judge(Protocol):
    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        """What to change about `attempt`. Advice only: the harness alone accepts."""
