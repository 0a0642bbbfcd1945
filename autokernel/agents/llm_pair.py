"""A language model as coder and as judge. The caller makes each call, so that it can meter and log it."""

from autokernel.agents.builtin import BuiltinJudge
from autokernel.agents.parsing import answer_text, find_source, find_verdict
from autokernel.agents.prompting import clip, coder_prompt, judge_prompt
from autokernel.agents.roles import Ask, Attempt, Brief, Draft
from autokernel.core.dialogue import Advice, Reply

_ADVICE_LIMIT = 2000  # characters


class LlmCoder:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def write(self, brief: Brief) -> Draft:
        reply = self._ask(coder_prompt(brief))
        return Draft(source=find_source(reply) or _failing_source(reply))


class LlmJudge:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def advise(self, brief: Brief, attempt: Attempt) -> Advice:
        reply = self._ask(judge_prompt(brief, attempt))
        by_rule = BuiltinJudge().advise(brief, attempt)
        if verdict := find_verdict(reply):
            return Advice(
                kind=by_rule.kind,
                finding=clip(verdict.finding, _ADVICE_LIMIT),
                remedy=clip(verdict.remedy, _ADVICE_LIMIT),
                concern=verdict.concern if attempt.evaluation.accepted else None,
            )
        prose = answer_text(reply).strip()
        if prose and not reply.cut_off:
            return by_rule.model_copy(update={"remedy": clip(prose, _ADVICE_LIMIT)})
        return by_rule


def _failing_source(reply: Reply) -> str:
    """Stands in for a missing file. Its rejection tells the next round what went wrong."""
    if reply.cut_off:
        reason = "The reply was cut off at the output limit. Reason less, and write a shorter file."
    else:
        reason = "The reply held no fenced Python block that defines ModelNew. Send the whole file."
    return f"raise ValueError({reason!r})\n"
