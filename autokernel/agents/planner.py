"""A language model as planner: it revises a tree of intentions, and rewrites the coder's guidance."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import StringConstraints, TypeAdapter, ValidationError

from autokernel.agents.parsing import find_object
from autokernel.agents.prompting import clip, planner_prompt
from autokernel.agents.roles import Ask, Attempt, Brief
from autokernel.core.dialogue import PromptTooLongError
from autokernel.core.plan import Edit, Intention, Move
from autokernel.core.record import Record

_MOST_EDITS = 12
_RECENT = 8  # attempts shown

Answer = TypeVar("Answer", bound=Record)


class _Revision(Record):
    edits: list[object]


class _Guidance(Record):
    guidance: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class LlmPlanner:
    """Makes one call, and takes an unusable reply as no change."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def revise(self, brief: Brief, tree: Sequence[Intention], moves: Sequence[Move]) -> tuple[Edit, ...]:
        """The edits that are well formed. Whether they fit the tree is for the search to decide."""
        revision = self._answer("revise", _Revision, brief, tree=tree, moves=moves)
        adapter: TypeAdapter[Edit] = TypeAdapter(Edit)
        edits = []
        for edit in revision.edits[:_MOST_EDITS] if revision else ():
            with contextlib.suppress(ValidationError):
                edits.append(adapter.validate_python(edit))
        return tuple(edits)

    def guide(self, brief: Brief, scored: Sequence[tuple[str | None, int, float]]) -> str | None:
        """New guidance, from the texts so far with their uses and scores, the best first."""
        answer = self._answer("guide", _Guidance, brief, scored=scored)
        return clip(answer.guidance, 1500) if answer else None

    def _answer(self, template: str, form: type[Answer], brief: Brief, **values: object) -> Answer | None:
        best = max((each for each in brief.tried if each.evaluation.timing), key=_standing, default=None)
        prompt = planner_prompt(template, brief, best=best, recent=brief.tried[-_RECENT:], **values)
        try:
            return find_object(self._ask(prompt), form)
        except PromptTooLongError:
            return None


def _standing(attempt: Attempt) -> float:
    return attempt.evaluation.timing.standing if attempt.evaluation.timing else 0.0
