"""The two roles of the search, and what they are told. Imports no torch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from autokernel.core.dialogue import Advice, Prompt, Reply
from autokernel.core.evaluation import Backend, Evaluation
from autokernel.core.knob import Choices
from autokernel.core.measurement import Counters
from autokernel.core.profile import Ceilings, Hardware, Hotspot
from autokernel.core.record import Record

Ask = Callable[[Prompt], Reply]  # meters and logs the call, and gives a stored reply back for free


class Draft(Record):
    source: str
    choices: Choices | None = None  # None unless the generator wrote it
    fault: str | None = None  # why it is rejected without being run


class Attempt(Record):
    """A candidate that the harness has seen."""

    source: str
    choices: Choices | None = None
    evaluation: Evaluation
    advice: Advice | None = None
    counters: Counters | None = None  # None while they are held back
    intention: str | None = None  # what it set out to do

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
    siblings: tuple[Attempt, ...] = ()  # the parent's other children
    seed: int = 0
    target: str | None = None  # the GPU that kernels are for
    intention: str | None = None  # the one change that the search asks for
    hints: tuple[str, ...] = ()  # kinds of kernel that the archive lacks
    guidance: str | None = None  # advice that has evolved during this search
    lessons: tuple[str, ...] = ()  # from earlier sessions
    playbooks: tuple[Path, ...] = ()  # the user's own folders
    keeps_signature: bool = False  # the search started from the user's own kernel


class Coder(Protocol):
    def write(self, brief: Brief) -> Draft | None:
        """The next candidate, or None if there is nothing new to try. May raise UnsupportedError."""


class Judge(Protocol):
    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        """What to change about `attempt`. Advice only: the harness alone accepts."""
