"""Fills the templates in prompts/. They are given code, shapes and measurements, and never a tensor."""

import re
import tokenize

import jinja2

from autokernel import playbooks
from autokernel.agents.diagnosis import roofline
from autokernel.agents.roles import Attempt, Brief
from autokernel.core.dialogue import Prompt


def coder_prompt(brief: Brief) -> Prompt:
    return Prompt(
        role="coder", system=_render("coder_system", brief), user=_render("coder", brief, parent=brief.parent)
    )


def judge_prompt(brief: Brief, attempt: Attempt) -> Prompt:
    mode = "judge_optimise" if attempt.evaluation.accepted else "judge_repair"
    return Prompt(
        role="judge", system=_render("judge_system", brief), user=_render(mode, brief, attempt=attempt)
    )


def clip(text: str, limit: int) -> str:
    """Keeps both ends: a compiler's first error comes first, and a traceback's last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def _render(template: str, brief: Brief, **values: object) -> str:
    with tokenize.open(brief.hotspot.problem.path) as problem:
        return _TEMPLATES.get_template(f"{template}.md.j2").render(
            brief=brief, problem=problem.read(), contract=playbooks.contract(brief.backend), **values
        )


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.agents", "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["roofline"] = roofline
_TEMPLATES.filters.update(
    clip=clip,
    fenced=_fenced,
    figure=lambda number: f"{float(f'{number:.3g}'):g}",
    one_line=lambda text: clip(" ".join(text.split()), 200),
)
