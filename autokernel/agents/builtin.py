"""The pair that needs no key: the generator as coder, and rules as judge."""

from pathlib import Path
from typing import TYPE_CHECKING

from autokernel.agents.diagnosis import name_bottleneck, name_fault
from autokernel.agents.mutation import proposals
from autokernel.agents.roles import Attempt, Brief, Draft
from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Backend

if TYPE_CHECKING:
    from autokernel.codegen.generator import Generator


class BuiltinCoder:
    """Starts from the generator's defaults, then varies the parent's choices."""

    def __init__(self) -> None:
        self._generators: dict[tuple[Path, Backend], Generator] = {}

    def write(self, brief: Brief) -> Draft | None:
        generator = self._generator(brief.hotspot.problem.path, brief.backend)
        sources = {attempt.source for attempt in brief.tried}
        seen = {frozenset(attempt.choices.items()) for attempt in brief.tried if attempt.choices is not None}
        for choices in proposals(generator.knobs, brief):
            if (key := frozenset(choices.items())) in seen:
                continue
            seen.add(key)
            if (source := generator.source(choices)) not in sources:
                return Draft(source=source, choices=choices)
        return None

    def _generator(self, problem: Path, backend: Backend) -> "Generator":
        from autokernel.codegen.generator import Generator  # imports torch

        if (problem, backend) not in self._generators:
            self._generators[problem, backend] = Generator(problem, backend)
        return self._generators[problem, backend]


class BuiltinJudge:
    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        if not attempt.evaluation.rejected:
            return name_bottleneck(brief, attempt)
        return name_fault(attempt.evaluation)
