"""Fills the templates in prompts/. They are given code, shapes and measurements, and never a tensor."""

import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

import jinja2

from autokernel import playbooks
from autokernel.agents.diagnosis import bottlenecks, evidence_text
from autokernel.agents.processor import describe_processor
from autokernel.agents.redaction import without_values
from autokernel.agents.roles import Attempt, Brief
from autokernel.agents.tuner import tunables_of
from autokernel.core.dialogue import Prompt, Role


class Retry(NamedTuple):
    """An answer that could not be used."""

    fault: str
    answer: str


class _Room(NamedTuple):
    """How much of each part a prompt holds. Texts are measured in characters."""

    inspiration: int
    playbook: int
    headers: bool
    attempts: int
    reason: int
    correct_parent: bool = True


# The fullest first. The problem, the contract, the advice and a candidate under repair are never left out.
_ROOMS = (
    _Room(inspiration=16_000, playbook=32_000, headers=True, attempts=40, reason=4000),
    _Room(inspiration=0, playbook=10_000, headers=False, attempts=12, reason=4000),
    _Room(inspiration=0, playbook=0, headers=False, attempts=3, reason=1200),
    _Room(inspiration=0, playbook=0, headers=False, attempts=0, reason=600, correct_parent=False),
)


def coder_prompts(brief: Brief, retry: Retry | None = None) -> Iterator[Prompt]:
    """Ever shorter ones, for a model whose context cannot hold the one before."""
    parent = brief.parent if brief.parent and brief.parent.source.strip() else None
    entries = entries_for(brief, parent)
    for room in _ROOMS:
        # A start from the user's kernel would lose its signature along with the parent.
        shown = room.correct_parent or brief.keeps_signature or (parent and parent.evaluation.rejected)
        yield _prompt(
            "coder",
            "coder",
            brief,
            room=room,
            retry=retry,
            parent=parent if shown else None,
            entries=_fitting(entries, room.playbook),
            headers=playbooks.headers(brief.backend, _problem_source(brief)) if room.headers else {},
        )


def judge_prompts(brief: Brief, attempt: Attempt, retry: Retry | None = None) -> Iterator[Prompt]:
    mode = "judge_repair" if attempt.evaluation.rejected else "judge_optimise"
    entries = entries_for(brief, attempt)
    for room in _ROOMS:
        moves = entries if room.playbook else []
        yield _prompt("judge", mode, brief, room=room, retry=retry, attempt=attempt, entries=moves)


def screen_prompts(brief: Brief, source: str) -> Iterator[Prompt]:
    yield _prompt("judge", "judge_screen", brief, source=source)


def planner_prompt(task: str, brief: Brief, **values: object) -> Prompt:
    return _prompt("planner", f"planner_{task}", brief, **values)


def entries_for(brief: Brief, attempt: Attempt | None = None) -> list[playbooks.Entry]:
    """The playbook entries that apply to the brief, those about the bottleneck of `attempt` first."""
    tags: list[str] = [brief.hotspot.bound]
    if attempt and not attempt.evaluation.rejected:
        tags += bottlenecks(brief, attempt)
    if attempt and attempt.advice and attempt.advice.concern:
        tags.append(attempt.advice.concern)
    hardware = brief.hardware
    return playbooks.retrieve(
        brief.backend,
        brief.playbooks,
        hardware=f"{hardware.name} {hardware.vector_isa} {brief.target or ''}",
        problem=_problem_source(brief),
        bottlenecks=tags,
        intention=brief.intention,
    )


def clip(text: str, limit: int) -> str:
    """Keeps both ends: a compiler's first error comes first, and a traceback's last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def _setting(source: str) -> str:
    """Tuned copies of one file share its first line, so their constants tell them apart."""
    values = " ".join(f"{name}={own}" for name, (own, *_) in (tunables_of(source) or {}).items())
    return f", with {clip(values, 200)}" if values else ""


def _whole_lines(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit].rpartition("\n")[0] + "\n[...]"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _fitting(entries: list[playbooks.Entry], characters: int) -> list[playbooks.Entry]:
    kept = []
    for entry in entries:
        if (size := len(entry.move) + len(entry.text)) <= characters:
            kept.append(entry)
            characters -= size
    return kept


def _prompt(role: Role, template: str, brief: Brief, **values: object) -> Prompt:
    values |= {"brief": brief, "problem": _problem_source(brief)}
    values["contract"] = playbooks.contract(brief.backend)

    def render(name: str) -> str:
        return _TEMPLATES.get_template(f"{name}.md.j2").render(values)

    # Each of the planner's tasks has a system prompt of its own.
    system = render(f"{template if role == 'planner' else role}_system")
    return Prompt(role=role, system=system, user=render(template))


def _problem_source(brief: Brief) -> str:
    with tokenize.open(brief.hotspot.problem.path) as problem:
        return problem.read()


def _numbered(source: str, first: int = 1, last: int | None = None) -> str:
    lines = source.rstrip("\n").split("\n")[first - 1 : last]
    return "\n".join(f"{number}| {line}" for number, line in enumerate(lines, start=first))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.agents", "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(evidence_text=evidence_text, describe_processor=describe_processor)
_TEMPLATES.filters.update(
    clip=clip,
    fenced=fenced,
    setting=_setting,
    whole_lines=_whole_lines,
    numbered=_numbered,
    without_values=without_values,
    figure=lambda number: f"{float(f'{number:.3g}'):g}",
    one_line=lambda text, limit=300: clip(" ".join(text.split()), limit),
)
