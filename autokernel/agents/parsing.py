"""Finds the file, the edits or the JSON object in whatever a language model wrote."""

import json
import re
from collections.abc import Iterator
from typing import TypeVar

from pydantic import BaseModel

from autokernel.agents.edits import EDIT, UnusableReplyError, apply_edits, has_edits
from autokernel.core.dialogue import Reply
from autokernel.core.syntax import parse_or_error

_OPENING_FENCE = re.compile(r"(?P<indent> *)(?P<fence>`{3,}|~{3,})[^`]*")
_DEFINES_CANDIDATE = re.compile(r"^(class ModelNew\b|ModelNew *=)", re.MULTILINE)
# Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
_REASONING = re.compile(r"\A\s*<think>.*?(</think>|\Z)|\A.*?^</think>", re.DOTALL | re.MULTILINE)
_IMPORTS = re.compile(r"^(import|from) \w", re.MULTILINE)

Model = TypeVar("Model", bound=BaseModel)


def answer_text(reply: Reply) -> str:
    """The reply without the reasoning that open models put before it."""
    return _REASONING.sub("", reply.text.replace("\r\n", "\n"))


def find_source(reply: Reply, parent: str | None = None) -> str:
    """The file that the reply holds, or makes of `parent`. It may not compile: the harness will say so."""
    text = answer_text(reply)
    edited = has_edits(text)
    if not reply.refused and (source := _whole_file(EDIT.sub("", text), reply.cut_off, excerpts=not edited)):
        return source
    if reply.cut_off:
        raise UnusableReplyError("The reply was cut off at the output limit. Reason less, and write less.")
    if reply.refused:
        raise UnusableReplyError("The request was refused. It asks only for a numerical kernel.")
    if not text.strip():
        raise UnusableReplyError("The reply was empty.")
    if not edited:
        raise UnusableReplyError("The reply held no fenced Python block that defines ModelNew, and no edits.")
    if parent is None:
        raise UnusableReplyError("There is no candidate to edit. Send a whole file.")
    return apply_edits(parent, text)


def find_object(reply: Reply, model: type[Model]) -> Model | None:
    """The last JSON object that is a valid `model`."""
    text = answer_text(reply)
    decoder = json.JSONDecoder(strict=False)  # allows line breaks in strings
    for brace in reversed(list(re.finditer(r'\{\s*"', text))):
        try:
            found = model.model_validate(decoder.raw_decode(text, brace.start())[0])
            found.model_dump_json()  # JSON can spell a lone surrogate, which no session could store
        except (ValueError, RecursionError):
            continue
        return found
    return None


def _whole_file(text: str, cut_off: bool, *, excerpts: bool) -> str | None:
    """The last one that defines ModelNew."""
    blocks = list(_fenced_blocks(text.split("\n"), keep_unclosed=not cut_off))
    if not cut_off and not isinstance(parse_or_error(text), Exception):
        blocks = [text]
    candidates = [block for block in blocks if _DEFINES_CANDIDATE.search(block)]
    # A block with no import is an excerpt that explains the file.
    files = [block for block in candidates if _IMPORTS.search(block)] or (candidates if excerpts else [])
    return files[-1].strip("\n") + "\n" if files else None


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
    return "unterminated triple-quoted" in str(parse_or_error(code))
