"""Finds the file or the verdict in whatever a language model wrote."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Annotated, get_args

from pydantic import StringConstraints, ValidationError, field_validator

from autokernel.core.dialogue import Reply
from autokernel.core.knob import Concern
from autokernel.core.record import Record

_OPENING_FENCE = re.compile(r"(?P<indent> *)(?P<fence>`{3,}|~{3,})[^`]*")
_DEFINES_CANDIDATE = re.compile(r"^(class ModelNew\b|ModelNew *=)", re.MULTILINE)
_IMPORTS = re.compile(r"^(import|from) \w", re.MULTILINE)

Sentence = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Verdict(Record):
    finding: Sentence
    remedy: Sentence
    concern: Concern | None = None

    @field_validator("concern", mode="before")
    @classmethod
    def _drop_unknown_concern(cls, value: object) -> object:
        return value if value in get_args(Concern) else None


def answer_text(reply: Reply) -> str:
    """The reply without the reasoning that open models put before it."""
    return re.sub(r"\A\s*<think>.*?(</think>|\Z)", "", reply.text, flags=re.DOTALL).replace("\r\n", "\n")


def find_source(reply: Reply) -> str | None:
    """The last whole file that defines ModelNew. It may not compile: the harness will say so."""
    text = answer_text(reply)
    blocks = list(_fenced_blocks(text.split("\n"), keep_unclosed=not reply.cut_off))
    if not reply.cut_off and _syntax_error(text) is None:
        blocks = [text]
    candidates = [block for block in blocks if _DEFINES_CANDIDATE.search(block)]
    # A block with no import is an excerpt that explains the file.
    files = [block for block in candidates if _IMPORTS.search(block)] or candidates
    return files[-1].strip("\n") + "\n" if files else None


def find_verdict(reply: Reply) -> Verdict | None:
    """The last JSON object that is a valid verdict."""
    text = answer_text(reply)
    decoder = json.JSONDecoder(strict=False)  # allows line breaks in strings
    for brace in reversed(list(re.finditer(r'\{\s*"', text))):
        try:
            return Verdict.model_validate(decoder.raw_decode(text, brace.start())[0])
        except (json.JSONDecodeError, ValidationError, RecursionError):
            continue
    return None


def _fenced_blocks(lines: list[str], *, keep_unclosed: bool) -> Iterator[str]:
    """Unlike in Markdown, a fence inside a Python string does not end its block."""
    start = 0
    while start < len(lines):
        opening = _OPENING_FENCE.fullmatch(lines[start])
        start += 1
        if opening is None:
            continue
        body = [line.removeprefix(opening["indent"]) for line in lines[start:]]
        fence = opening["fence"]
        ends = [i for i, line in enumerate(body) if fence in line and not line.strip().strip(fence[0])]
        if not ends:
            if keep_unclosed:
                yield "\n".join(body)
            return
        end = next((i for i in ends if not _ends_in_string("\n".join(body[:i]))), ends[0])
        yield "\n".join(body[:end])
        start += end + 1


def _ends_in_string(code: str) -> bool:
    return "unterminated triple-quoted" in (_syntax_error(code) or "")


def _syntax_error(code: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)
    return None
