"""A language model as coder and as judge. The caller makes each call, so that it can meter and log it.

Which calls are made depends on the replies alone, so stored replies lead a resumed run the same way.
"""

from collections.abc import Iterable
from typing import Annotated, get_args

from pydantic import StrictBool, StringConstraints, field_validator

from autokernel.agents.builtin import BuiltinJudge
from autokernel.agents.edits import UnusableReplyError
from autokernel.agents.parsing import answer_text, find_object, find_source
from autokernel.agents.prompting import Retry, clip, coder_prompts, judge_prompts, screen_prompts
from autokernel.agents.roles import Ask, Attempt, Brief, Draft
from autokernel.core.dialogue import Advice, OverBudgetError, Prompt, PromptTooLongError, Reply
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Concern
from autokernel.core.record import Record

_TRIES = 2
_ADVICE_LIMIT = 3000  # characters
_MOST_STRETCHES = 6

Sentence = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Critique(Record):
    finding: Sentence
    remedy: Sentence
    lines: tuple[tuple[int, int] | int, ...] = ()
    concern: Concern | None = None

    @field_validator("concern", mode="before")
    @classmethod
    def _drop_unknown_concern(cls, value: object) -> object:
        return value if value in get_args(Concern) else None


class Screening(Record):
    reject: StrictBool
    reason: str = ""


class LlmCoder:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def write(self, brief: Brief) -> Draft:
        retry = None
        for _ in range(_TRIES):
            try:
                reply = _ask_first_that_fits(self._ask, coder_prompts(brief, retry))
            except PromptTooLongError as error:
                raise UnsupportedError(
                    f"even the shortest prompt is too long for the model. {error}"
                ) from None
            try:
                return Draft(source=find_source(reply, brief.parent.source if brief.parent else None))
            except UnusableReplyError as error:
                retry = Retry(str(error), answer_text(reply))
        assert retry is not None
        return Draft(source="", fault=retry.fault)


class LlmJudge:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        retry = None
        for _ in range(_TRIES):
            try:
                reply = _ask_first_that_fits(self._ask, judge_prompts(brief, attempt, retry))
                return _read_advice(reply, attempt)
            except UnusableReplyError as error:
                retry = Retry(str(error), answer_text(reply))
            except PromptTooLongError:
                break
        return BuiltinJudge().advise(brief, attempt)

    def screen(self, brief: Brief, source: str) -> str | None:
        """Why `source` is not worth running. None says nothing in its favour."""
        try:
            reply = _ask_first_that_fits(self._ask, screen_prompts(brief, source))
        except PromptTooLongError:
            return None
        screening = find_object(reply, Screening)
        return (
            (clip(screening.reason.strip(), _ADVICE_LIMIT) or None)
            if screening and screening.reject
            else None
        )


def _ask_first_that_fits(ask: Ask, prompts: Iterable[Prompt]) -> Reply:
    """The first that fits both the model's context and the budget."""
    refusals: dict[Prompt, Exception] = {}
    for prompt in prompts:
        try:
            if prompt not in refusals:
                return ask(prompt)
        except (PromptTooLongError, OverBudgetError) as error:
            refusals[prompt] = error
    raise refusals[prompt]


def _read_advice(reply: Reply, attempt: Attempt) -> Advice:
    critique = find_object(reply, Critique)
    if critique is None:
        cause = "was cut off at the output limit" if reply.cut_off else "held no JSON object with those keys"
        raise UnusableReplyError(f"The reply {cause}.")
    stretches = [(each, each) if isinstance(each, int) else each for each in critique.lines]
    count = attempt.source.count("\n") + 1
    if not all(1 <= first <= last <= count for first, last in stretches):
        raise UnusableReplyError(f'"lines" must hold pairs [first, last] between 1 and {count}.')
    repair = attempt.evaluation.rejected
    return Advice(
        kind="repair" if repair else "optimise",
        finding=clip(critique.finding, _ADVICE_LIMIT),
        remedy=clip(critique.remedy, _ADVICE_LIMIT),
        concern=None if repair else critique.concern,
        lines=tuple(stretches[:_MOST_STRETCHES]),
    )
