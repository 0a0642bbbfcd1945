"""The pair that needs no key: the generator as coder, and rules as judge."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from autokernel.agents.diagnosis import name_bottleneck, name_fault
from autokernel.agents.mutation import Steering, proposals
from autokernel.agents.roles import Attempt, Brief, Draft
from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Backend
from autokernel.core.knob import Choices, Knob
from autokernel.core.record import digest

_UNSTEERED = Steering()


class KernelSpace(Protocol):
    """What the coder needs of a generator."""

    knobs: tuple[Knob, ...]

    def source(self, choices: Choices) -> str: ...


def _generator_for(brief: Brief) -> KernelSpace:
    from autokernel.codegen.generator import Generator  # imports torch

    return Generator(brief.hotspot.problem.path, brief.backend, brief.target)


class BuiltinCoder:
    """Starts from the generator's defaults, then varies the parent's choices."""

    def __init__(self, open_space: Callable[[Brief], KernelSpace] = _generator_for) -> None:
        self._open_space = open_space
        self._generators: dict[tuple[Path, Backend], KernelSpace] = {}

    def write(self, brief: Brief, steering: Steering = _UNSTEERED) -> Draft | None:
        generator = self._generator(brief)
        sources = {attempt.source for attempt in brief.tried}
        tried = (attempt.choices for attempt in brief.tried if attempt.choices is not None)
        seen = {frozenset(choices.items()) for choices in (*tried, *steering.pending)}
        for choices in proposals(generator.knobs, brief, steering):
            if (key := frozenset(choices.items())) in seen:
                continue
            seen.add(key)
            source = generator.source(choices)
            if source not in sources and digest(source) not in steering.sources:
                return Draft(source=source, choices=choices)
        return None

    def knobs(self, brief: Brief) -> tuple[Knob, ...]:
        return self._generator(brief).knobs

    def _generator(self, brief: Brief) -> KernelSpace:
        key = brief.hotspot.problem.path, brief.backend
        if key not in self._generators:
            self._generators[key] = self._open_space(brief)
        return self._generators[key]


class BuiltinJudge:
    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        if not attempt.evaluation.rejected:
            return name_bottleneck(brief, attempt)
        return name_fault(attempt.evaluation)
